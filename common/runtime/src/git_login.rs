//! Passes HTTP credentials to git through its environment, which other users cannot read, and stops
//! it from being redirected off https.

use anyhow::{Result, ensure};

use crate::config::Secret;

const HELPER: &str =
    r#"!f() { printf 'username=%s\npassword=%s\n' "$BRINE_GIT_USER" "$BRINE_GIT_PASSWORD"; }; f"#;

pub struct Login {
    user: String,
    password: Secret,
}

impl Login {
    pub fn new(user: &str, password: &str) -> Result<Self> {
        let is_multiline = [user, password].iter().any(|text| text.contains(['\n', '\r', '\0']));
        ensure!(!is_multiline, "the user and the password must each be one line");
        Ok(Self { user: user.into(), password: password.to_owned().into() })
    }

    /// Splits the credentials off an HTTP URL. Any other URL is returned unchanged.
    pub fn split_from(url: &str) -> Result<(String, Option<Self>)> {
        let Some((scheme, written)) =
            site(url).and_then(|(scheme, site)| Some((scheme, site.rsplit_once('@')?.0)))
        else {
            return Ok((url.into(), None));
        };
        let (user, password) = written.split_once(':').unwrap_or((written, ""));
        let login = Self::new(&percent_decode(user), &percent_decode(password))?;
        let rest = &url[scheme.len() + "://".len() + written.len() + 1..];
        Ok((format!("{scheme}://{rest}"), Some(login)))
    }

    pub fn has_password(&self) -> bool {
        !self.password.expose().is_empty()
    }

    pub fn environment(&self) -> [(&'static str, &str); 2] {
        [("BRINE_GIT_USER", &self.user), ("BRINE_GIT_PASSWORD", self.password.expose())]
    }

    /// The variable that names the user for the host of `url`, as a user in the URL would.
    pub fn user_variable(&self, url: &str) -> (&'static str, String) {
        let setting = format!("credential.{}username={}", scope(Some(url)), self.user);
        ("GIT_CONFIG_PARAMETERS", format!("'{}'", setting.replace('\'', r"'\''")))
    }

    /// Values for `git -c` that make git read the [`environment`](Self::environment). They contain
    /// no secret. With a URL, which must have no credentials, they apply only to its host.
    pub fn settings(url: Option<&str>) -> [String; 2] {
        // The first value disables the user's own credential helpers, which would store the
        // password.
        ["credential.helper=".into(), format!("credential.{}helper={HELPER}", scope(url))]
    }
}

/// The value for `git -c` that blocks a redirect to http, if `url` is https. Unlike `never`, `user`
/// still lets an `insteadOf` setting name an http mirror.
pub fn https_only(url: &str) -> Option<&'static str> {
    url.starts_with("https://").then_some("protocol.http.allow=user")
}

/// The part of a `credential.` key that limits it to the host of a URL.
fn scope(url: Option<&str>) -> String {
    url.and_then(site).map(|(scheme, site)| format!("{scheme}://{site}.")).unwrap_or_default()
}

/// The scheme and the authority of an HTTP URL.
fn site(url: &str) -> Option<(&str, &str)> {
    let (scheme, rest) = url.split_once("://")?;
    Some((scheme, rest.split('/').next()?)).filter(|_| ["http", "https"].contains(&scheme))
}

fn percent_decode(text: &str) -> String {
    let mut parts = text.split('%');
    let mut bytes = Vec::from(parts.next().unwrap_or_default());
    for part in parts {
        match part.get(..2).and_then(|digits| u8::from_str_radix(digits, 16).ok()) {
            Some(byte) => bytes.extend([&[byte], &part.as_bytes()[2..]].concat()),
            None => bytes.extend(format!("%{part}").bytes()),
        }
    }
    String::from_utf8_lossy(&bytes).into_owned()
}
