from django.urls import URLPattern, path

from busadmin.api import findings, openapi, queues, read, search, send, service, settle, tokens
from busadmin.standby import api

urlpatterns: list[URLPattern] = [
    path("api/pgmq/send", send.send),
    path("api/pgmq/send_batch", send.send_batch),
    path("api/pgmq/read", read.read),
    path("api/pgmq/read_batch", read.read_batch),
    path("api/pgmq/archive", settle.archive),
    path("api/pgmq/archive_batch", settle.archive_batch),
    path("api/pgmq/requeue", settle.requeue),
    path("api/pgmq/extend", settle.extend),
    path("api/pgmq/delete", settle.delete),
    path("api/pgmq/redrive", settle.redrive),
    path("api/pgmq/depth/<path:queue>", queues.depth),
    path("api/pgmq/peek/<path:queue>", queues.peek),
    path("api/pgmq/archives/<path:queue>", queues.archives),
    path("api/pgmq/queues", queues.queues),
    path("api/pgmq/queue/<path:queue>", queues.queue),
    path("api/bus/dashboard", service.dashboard),
    path("api/bus/whoami", service.whoami),
    path("health", service.health),
    path(".well-known/agent-card.json", service.agent_card),
    *findings.urlpatterns,
    *openapi.urlpatterns,
    *search.urlpatterns,
    *api.urlpatterns,
    *tokens.urlpatterns,
]
