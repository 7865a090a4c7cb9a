//! An HTTP or HTTPS URL, and the resolution of links against it.

use std::fmt::{self, Write};

use brine_runtime::url::Url;

/// A URL without credentials or a fragment. Its query may be secret, so no message shows it.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(crate) struct Address {
    pub(super) origin: Origin,
    /// The path and the query.
    target: String,
}

#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) struct Origin {
    pub(super) is_https: bool,
    /// In lowercase, with its port unless that is the scheme's own.
    pub(super) host: String,
}

impl Origin {
    fn scheme(&self) -> &'static str {
        if self.is_https { "https" } else { "http" }
    }
}

impl fmt::Display for Origin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}://{}", self.scheme(), self.host)
    }
}

impl Address {
    /// Also returns the URL's `USER:PASSWORD`. An error quotes nothing of the URL.
    pub(crate) fn parse(text: &str) -> Result<(Self, Option<&str>), &'static str> {
        const NOT_HTTP: &str = "it is not an http or https URL";
        if text.contains(char::is_control) {
            return Err("it has a control character");
        }
        let url = Url::split(text).ok_or(NOT_HTTP)?;
        let (is_https, default_port) = match &*url.scheme.to_ascii_lowercase() {
            "https" => (true, ":443"),
            "http" => (false, ":80"),
            _ => return Err(NOT_HTTP),
        };
        let host = url.host.strip_suffix(default_port).unwrap_or(url.host).to_lowercase();
        let is_in_host = |c: char| c.is_alphanumeric() || "-._:[]%".contains(c);
        if host.is_empty() || !host.chars().all(is_in_host) || !url.has_valid_port() {
            return Err("it has no valid host and port; in a password, write `/`, `?` and `#` as \
                        %2F, %3F and %23");
        }
        let origin = Origin { is_https, host };
        Ok((Self { origin, target: normalize(url.rest) }, url.credentials))
    }

    /// Resolves a link as RFC 3986 does, and drops any credentials in it.
    pub(super) fn join(&self, link: &str) -> Result<Self, &'static str> {
        let (origin, path) = (&self.origin, self.path());
        let link = link.trim().split('#').next().unwrap_or_default();
        let has_scheme = link.split(['/', '?']).next().is_some_and(|it| it.contains(':'));
        let whole = match link.as_bytes() {
            _ if has_scheme => link.to_owned(),
            [] => return Ok(self.clone()),
            [b'/', b'/', ..] => format!("{}:{link}", origin.scheme()),
            [b'/', ..] => format!("{origin}{link}"),
            [b'?', ..] => format!("{origin}{path}{link}"),
            _ => format!("{origin}{}/{link}", path.rsplit_once('/').map_or("", |it| it.0)),
        };
        Self::parse(&whole).map(|(address, _)| address)
    }

    pub(super) fn path(&self) -> &str {
        self.target.split('?').next().unwrap_or_default()
    }

    /// The whole URL, for a request.
    pub(super) fn expose(&self, credentials: Option<&str>) -> String {
        let login = credentials.map(|it| format!("{}@", encode(it))).unwrap_or_default();
        format!("{}://{login}{}{}", self.origin.scheme(), self.origin.host, self.target)
    }
}

/// Removes the fragment and the path's `.` and `..`, so that a page has one address.
fn normalize(rest: &str) -> String {
    let rest = rest.split('#').next().unwrap_or_default();
    let (path, query) = rest.split_at(rest.find('?').unwrap_or(rest.len()));
    let mut segments = Vec::new();
    for segment in path.split('/').skip(1) {
        match segment {
            "." => {}
            ".." => segments.truncate(segments.len().saturating_sub(1)),
            _ => segments.push(segment),
        }
    }
    segments.extend((path.ends_with("/.") || path.ends_with("/..")).then_some(""));
    encode(&format!("/{}{query}", segments.join("/")))
}

/// Percent-encodes spaces and what is not ASCII.
fn encode(text: &str) -> String {
    let mut encoded = String::new();
    for byte in text.bytes() {
        match byte.is_ascii_graphic() {
            true => encoded.push(byte.into()),
            false => write!(encoded, "%{byte:02X}").expect("a String takes every write"),
        }
    }
    encoded
}
