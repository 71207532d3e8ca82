SELECT pgmq.send('bench_0', '{"from": "bench", "to": "worker", "subject": "work", "body": "abcdefghijabcdefghijabcdefghijabcdefghijabcdefghijabcdefghijabcdefghijabcdefghijabcdefghijabcdefghijabcdefghijabcdefghijabcdefghijabcdefghij"}'::jsonb);
SELECT coalesce(max(msg_id), 0) AS id FROM pgmq.read('bench_0', 60, 1) \gset
SELECT pgmq.archive('bench_0', :id::bigint);
