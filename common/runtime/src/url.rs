//! Splits URLs, and redacts their secrets for display.

/// Removes the user, password, query and fragment, any of which may be a secret. An SSH user
/// without a password stays.
pub fn redact(address: &str) -> String {
    let Some(url) = Url::split(address) else {
        let is_path = address.starts_with('/') || !address.contains(['@', '?']);
        return if is_path { address.into() } else { "...".into() };
    };
    if ["salt", "file"].contains(&url.scheme) {
        return address.into();
    }
    let path = url.rest.split(['?', '#', ';']).next().unwrap_or_default();
    // If the password contains `/`, the apparent host and path are part of it. A proxy URL's path
    // may be another URL, with its own password.
    let may_be_password =
        url.credentials.is_some() || url.host.contains(':') || path.contains("://");
    if !url.has_valid_port() || may_be_password && path.contains('@') {
        return format!("{}://...", url.scheme);
    }
    match url.credentials.filter(|it| url.scheme.ends_with("ssh") && !it.contains(':')) {
        Some(user) => format!("{}://{user}@{}{path}", url.scheme, url.host),
        None => format!("{}://{}{path}", url.scheme, url.host),
    }
}

/// Applies [`redact`] to each URL in `text`.
pub fn without_credentials(text: &str) -> String {
    let hide = |word: &str| {
        let Some((head, tail)) = word.split_once("://") else { return word.to_owned() };
        let is_after = |c: char| c.is_whitespace() || "'\"),.:;>".contains(c);
        let start = head.trim_end_matches(is_in_scheme).len();
        let end = word.len() - tail.len() + tail.trim_end_matches(is_after).len();
        format!("{}{}{}", &word[..start], redact(&word[start..end]), &word[end..])
    };
    text.split_inclusive(char::is_whitespace).map(hide).collect()
}

pub struct Url<'a> {
    pub scheme: &'a str,
    pub credentials: Option<&'a str>,
    /// With its port.
    pub host: &'a str,
    /// The path, the query and the fragment.
    pub rest: &'a str,
}

impl<'a> Url<'a> {
    pub fn split(text: &'a str) -> Option<Self> {
        let (scheme, tail) = text.split_once("://")?;
        let (authority, rest) = tail.split_at(tail.find(['/', '?', '#']).unwrap_or(tail.len()));
        let (credentials, host) =
            authority.rsplit_once('@').map_or((None, authority), |(it, host)| (Some(it), host));
        let is_scheme = scheme.chars().all(is_in_scheme);
        is_scheme.then_some(Self { scheme, credentials, host, rest })
    }

    pub fn has_valid_port(&self) -> bool {
        let after_address = self.host.rsplit(']').next().unwrap_or_default();
        after_address.split_once(':').is_none_or(|(_, port)| port.parse::<u16>().is_ok())
    }
}

fn is_in_scheme(c: char) -> bool {
    c.is_ascii_alphanumeric() || "+-.".contains(c)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_text_keeps_all_but_the_secrets_of_its_urls() {
        for (text, expected) in [
            ("at 'https://me:p@ss@host/a?key=1': 403\n", "at 'https://host/a': 403\n"),
            ("(http://token@host:80), http://host/a#key", "(http://host:80), http://host/a"),
            ("deb https://me:pa/ss@host/a x main", "deb https://... x main"),
            ("http://proxy/https://me:word@host/a", "http://..."),
            ("ssh://git@host/a ssh://me:word@host/a", "ssh://git@host/a ssh://host/a"),
            ("git@host:a file:///a@b é:// ://", "git@host:a file:///a@b é:// ://"),
        ] {
            assert_eq!(without_credentials(text), expected);
        }
    }
}
