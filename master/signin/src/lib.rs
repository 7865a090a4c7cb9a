//! Checks passwords and identity tokens: htpasswd, PAM, LDAP and OpenID Connect.
