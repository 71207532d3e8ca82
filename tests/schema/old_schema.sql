-- The old bus's schema file, written from its description. Like the real one, it can be piped in
-- again. Its names are deliberately not the ones that PostgreSQL or Cortex Bus would choose.
CREATE SCHEMA IF NOT EXISTS bus;

CREATE TABLE IF NOT EXISTS bus.queues (
    name text PRIMARY KEY,
    created_at timestamptz DEFAULT now(),
    max_retries int DEFAULT 3,
    vt_default int DEFAULT 60,
    is_dlq boolean DEFAULT false,
    parent_queue text CONSTRAINT "Parent FK" REFERENCES bus.queues
);
CREATE TABLE IF NOT EXISTS bus.messages (
    msg_id uuid PRIMARY KEY DEFAULT gen_random_uuid(),
    queue_name text REFERENCES bus.queues ON DELETE CASCADE,
    body jsonb,
    priority int DEFAULT 0,
    state text DEFAULT 'pending' CONSTRAINT chk_7f3
        CHECK (state IN ('pending', 'visible', 'processing', 'completed', 'failed', 'dlq')),
    enqueued_at timestamptz DEFAULT now(),
    visible_after timestamptz DEFAULT now(),
    timeout_at timestamptz,
    retry_count int DEFAULT 0,
    max_retries int DEFAULT 3,
    error text,
    correlation_id text DEFAULT '',
    version int DEFAULT 1
);
CREATE INDEX IF NOT EXISTS messages_ready ON bus.messages (queue_name, state, priority DESC);
CREATE INDEX IF NOT EXISTS ix_corr ON bus.messages (correlation_id);
CREATE TABLE IF NOT EXISTS bus.archives (
    LIKE bus.messages INCLUDING ALL,
    archived_at timestamptz DEFAULT now(),
    archived_by text DEFAULT 'system'
);
CREATE TABLE IF NOT EXISTS bus.tokens (
    agent_name text PRIMARY KEY,
    token_hash text NOT NULL,
    is_active boolean DEFAULT true,
    rotated_at timestamptz DEFAULT now(),
    expires_at timestamptz DEFAULT now() + interval '90 days',
    created_at timestamptz DEFAULT now()
);
CREATE TABLE IF NOT EXISTS bus.permissions (
    agent_name text PRIMARY KEY,
    can_read text[] DEFAULT '{}',
    can_write text[] DEFAULT '{}',
    is_admin boolean DEFAULT false,
    created_at timestamptz DEFAULT now(),
    labels jsonb,
    config jsonb
);
CREATE TABLE IF NOT EXISTS bus.audit_log (
    id bigserial PRIMARY KEY,
    agent_name text NOT NULL,
    action text NOT NULL,
    queue_name text,
    details jsonb,
    ip_address text,
    user_agent text,
    created_at timestamptz DEFAULT now()
);

INSERT INTO bus.queues (name) VALUES ('inbox_orchestrator') ON CONFLICT DO NOTHING;

CREATE OR REPLACE FUNCTION bus.send(
    p_queue text, p_body jsonb, p_priority int = 0, p_correlation_id text = NULL,
    p_max_retries int = NULL
) RETURNS uuid LANGUAGE sql AS $$
    INSERT INTO bus.queues (name) VALUES (p_queue) ON CONFLICT DO NOTHING;
    INSERT INTO bus.messages (queue_name, body, priority, correlation_id, max_retries)
    VALUES (p_queue, p_body, p_priority, coalesce(p_correlation_id, ''), coalesce(p_max_retries, 3))
    RETURNING msg_id
$$;

CREATE OR REPLACE FUNCTION bus.read(p_queue text, p_vt int = NULL) RETURNS jsonb LANGUAGE sql AS $$
    UPDATE bus.messages
    SET state = 'processing', timeout_at = now() + coalesce(p_vt, 60) * interval '1 second'
    WHERE msg_id = (
        SELECT msg_id FROM bus.messages WHERE queue_name = p_queue AND state = 'pending'
        ORDER BY priority DESC, enqueued_at LIMIT 1 FOR UPDATE SKIP LOCKED)
    RETURNING jsonb_build_object('msg_id', msg_id, 'body', body)
$$;

CREATE OR REPLACE FUNCTION bus.archive(p_queue text, p_msg_id uuid, p_archived_by text = 'system')
RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO bus.archives
    SELECT *, now(), p_archived_by FROM bus.messages WHERE (queue_name, msg_id) = (p_queue, p_msg_id);
    DELETE FROM bus.messages WHERE (queue_name, msg_id) = (p_queue, p_msg_id);
    RETURN FOUND;
END $$;

CREATE OR REPLACE FUNCTION bus.depth(p_queue text) RETURNS int LANGUAGE sql AS $$
    SELECT count(*)::int FROM bus.messages WHERE queue_name = p_queue AND state = 'pending'
$$;

CREATE OR REPLACE FUNCTION bus.recover_timeouts() RETURNS int LANGUAGE sql AS $$
    WITH recovered AS (
        UPDATE bus.messages SET state = 'pending', retry_count = retry_count + 1
        WHERE state = 'processing' AND timeout_at < now() RETURNING 1)
    SELECT count(*)::int FROM recovered
$$;

-- An overload from before requeue took an error, which makes a call without one ambiguous.
CREATE OR REPLACE FUNCTION bus.requeue(p_queue text, p_msg_id uuid) RETURNS boolean
LANGUAGE sql AS $$
    UPDATE bus.messages SET state = 'pending' WHERE msg_id = p_msg_id RETURNING true
$$;
