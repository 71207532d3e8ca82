"""Single sign-on by OpenID Connect. It needs the `sso` extra."""
