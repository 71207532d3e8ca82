from django.urls import include, path

from busadmin.console.error_handlers import handler400, handler403, handler404  # noqa: F401

urlpatterns = [
    path("", include("busadmin.api.urls")),
    path("", include("busadmin.console.urls")),
]
