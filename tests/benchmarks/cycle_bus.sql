SELECT bus.send('bench_0', '{"from": "bench", "to": "worker", "subject": "work", "body": "abcdefghijabcdefghijabcdefghijabcdefghijabcdefghijabcdefghijabcdefghijabcdefghijabcdefghijabcdefghijabcdefghijabcdefghijabcdefghijabcdefghij"}');
SELECT coalesce(bus.read('bench_0', 60) ->> 'msg_id', gen_random_uuid()::text) AS id \gset
SELECT bus.archive('bench_0', :id);
