-- The SQL that operators of the old bus paste from their runbook, with its placeholders.

-- overview
SELECT queue_name, state, COUNT(*) as count FROM bus.messages
GROUP BY queue_name, state ORDER BY queue_name, state;

-- counts
SELECT queue_name, state, COUNT(*) FROM bus.messages GROUP BY 1,2;

-- fleet scan
SELECT queue_name, state, COUNT(*) as count,
    MIN(enqueued_at)::timestamptz(0) as oldest, MAX(enqueued_at)::timestamptz(0) as newest
FROM bus.messages GROUP BY queue_name, state ORDER BY queue_name, state;

-- dlq depth
SELECT queue_name, state, COUNT(*) as count,
    MIN(enqueued_at)::timestamptz(0) as oldest, MAX(enqueued_at)::timestamptz(0) as newest
FROM bus.messages WHERE queue_name LIKE '%dlq%'
GROUP BY queue_name, state ORDER BY queue_name, state;

-- dlq content
SELECT queue_name, COALESCE(body->>'from', '(empty)') as sender, body->>'subject' as subject,
    body->>'topic' as topic, retry_count, error, enqueued_at::timestamptz(0)
FROM bus.messages WHERE state = 'pending' AND queue_name LIKE '%dlq%'
ORDER BY queue_name, enqueued_at DESC LIMIT 50;

-- queues
SELECT name, is_dlq, parent_queue, max_retries FROM bus.queues ORDER BY name;

-- recover
SELECT bus.recover_timeouts();

-- stuck
SELECT queue_name, retry_count, COUNT(*) as count,
    MIN(enqueued_at)::timestamptz(0) as oldest, MAX(enqueued_at)::timestamptz(0) as newest,
    COALESCE(body->>'from', '(null)') as sender, body->>'subject' as subject,
    body->>'topic' as topic
FROM bus.messages WHERE state = 'pending' AND retry_count >= (
    SELECT COALESCE(max_retries, 3) FROM bus.queues WHERE name = bus.messages.queue_name)
GROUP BY queue_name, retry_count, body->>'from', body->>'subject', body->>'topic'
HAVING COUNT(*) > 0 ORDER BY COUNT(*) DESC LIMIT 20;

-- stuck ids
SELECT msg_id::text, queue_name, body->>'subject' as subject, retry_count,
    enqueued_at::timestamptz(0)
FROM bus.messages WHERE state = 'pending'
    AND retry_count >= (SELECT max_retries FROM bus.queues WHERE name = bus.messages.queue_name)
    AND queue_name = 'inbox_target'
ORDER BY enqueued_at;

-- archive one
SELECT bus.archive('inbox_target', '<msg_id>'::uuid, 'remediation');

-- archive by update
UPDATE bus.messages SET state = 'archived', archived_at = NOW() WHERE state = 'pending'
    AND retry_count >= (SELECT max_retries FROM bus.queues WHERE name = bus.messages.queue_name)
    AND queue_name = 'inbox_target';

-- raw count
SELECT COUNT(*) as count, queue_name FROM bus.messages
WHERE state = 'pending' AND body->>'from' IS NULL AND body ? 'raw'
GROUP BY queue_name ORDER BY COUNT(*) DESC;

-- raw content
SELECT msg_id, queue_name, body->'raw'->>'from' as actual_sender,
    body->'raw'->>'subject' as actual_subject, body->'raw'->>'topic' as actual_topic,
    enqueued_at::timestamptz(0)
FROM bus.messages WHERE state = 'pending' AND body->>'from' IS NULL AND body ? 'raw'
ORDER BY enqueued_at DESC LIMIT 20;

-- flag dlqs
UPDATE bus.queues SET is_dlq = true WHERE name LIKE '%_dlq%' AND is_dlq = false;

-- add missing dlqs
INSERT INTO bus.queues (name, is_dlq, parent_queue)
SELECT DISTINCT m.queue_name || '_dlq', true, m.queue_name
FROM bus.messages m LEFT JOIN bus.queues q ON q.name = m.queue_name || '_dlq'
WHERE q.name IS NULL AND m.state = 'processing'
    AND m.timeout_at < now() AND m.retry_count >= m.max_retries
ON CONFLICT (name) DO NOTHING;

-- one dlq
SELECT name FROM bus.queues WHERE name = '<queue>_dlq';

-- missing dlqs
SELECT name FROM bus.queues
WHERE is_dlq = false AND name || '_dlq' NOT IN (SELECT name FROM bus.queues);

-- tokens
SELECT agent_name, substring(token_hash::text, 1, 20) as token_prefix, rotated_at
FROM bus.tokens ORDER BY agent_name;

-- rotate
UPDATE bus.tokens SET token_hash='<hash>', rotated_at=NOW() WHERE agent_name='<agent>';

-- whose token
SELECT agent_name FROM bus.tokens WHERE token_hash='<hash>' AND is_active=true;

-- hash of agent
SELECT token_hash FROM bus.tokens WHERE agent_name='<agent>';
