//! An HTTP response: its status, the headers that matter for paging and retries, and its body.

use std::fs::File;
use std::io::{self, Read, Seek};
use std::os::unix::fs::FileExt;
use std::time::{Duration, SystemTime};

use flate2::read::{MultiGzDecoder, ZlibDecoder};

const GZIP_SIGNATURE: [u8; 2] = [0x1f, 0x8b];

pub(super) struct Response {
    pub(super) status: u16,
    /// The header lines.
    head: String,
    /// As it was sent, which may be compressed.
    body: File,
}

impl Response {
    /// `dump` has the status line and the headers of each answer, of which the last one counts.
    pub(super) fn new(dump: &str, body: File) -> Option<Self> {
        let last = dump.rsplit_once("\nHTTP/").map_or(dump, |(_, last)| last);
        let (status_line, head) = last.split_once('\n')?;
        let status = status_line.split_whitespace().nth(1)?.parse().ok()?;
        // An old server may continue a header on an indented line.
        Some(Self { status, head: head.replace("\r\n ", " ").replace("\r\n\t", " "), body })
    }

    fn headers(&self, name: &'static str) -> impl Iterator<Item = &str> {
        let lines = self.head.lines().filter_map(|line| line.split_once(':'));
        lines.filter(move |it| it.0.eq_ignore_ascii_case(name)).map(|it| it.1.trim())
    }

    pub(super) fn header(&self, name: &'static str) -> Option<&str> {
        self.headers(name).next()
    }

    /// How long the server asks to be left alone. A date is compared with the server's own clock.
    pub(super) fn retry_after(&self) -> Option<Duration> {
        let value = self.header("retry-after")?;
        if let Ok(seconds) = value.parse::<f64>() {
            return Duration::try_from_secs_f64(seconds.min(u32::MAX.into())).ok();
        }
        let date = |text: &str| httpdate::parse_http_date(text).ok();
        let now = self.header("date").and_then(date).unwrap_or_else(SystemTime::now);
        Some(date(value)?.duration_since(now).unwrap_or_default())
    }

    /// The target of the `Link` whose relation is `next`.
    pub(super) fn next_link(&self) -> Result<Option<&str>, &'static str> {
        for mut rest in self.headers("link") {
            while !rest.is_empty() {
                let link = rest.strip_prefix('<').and_then(|it| it.split_once('>'));
                let (target, after) = link.ok_or("its Link header is not valid")?;
                let (mut parameters, others) = split_unquoted(after, ',');
                while !parameters.is_empty() {
                    let (parameter, more) = split_unquoted(parameters, ';');
                    if is_next(parameter) {
                        return Ok(Some(target));
                    }
                    parameters = more;
                }
                rest = others.trim_start_matches([' ', '\t', ',']);
            }
        }
        Ok(None)
    }

    /// Reads the body from its start. It is decompressed here, since curl accepts compressed data
    /// that is cut short.
    pub(super) fn body(&self) -> io::Result<Box<dyn Read + '_>> {
        let (mut file, mut start) = (&self.body, [0; 2]);
        file.rewind()?;
        file.read_at(&mut start, 0)?;
        match self.header("content-encoding").map(str::to_ascii_lowercase).as_deref() {
            _ if start == GZIP_SIGNATURE => Ok(Box::new(MultiGzDecoder::new(file))),
            Some("deflate") => Ok(Box::new(ZlibDecoder::new(file))),
            Some("br" | "zstd" | "compress") => {
                Err(io::Error::other("it is compressed, and with neither gzip nor deflate"))
            }
            _ => Ok(Box::new(file)),
        }
    }
}

fn is_next(parameter: &str) -> bool {
    parameter.split_once('=').is_some_and(|(name, value)| {
        let mut relations = value.trim().trim_matches(['"', '\'']).split_whitespace();
        name.trim().eq_ignore_ascii_case("rel")
            && relations.any(|it| it.eq_ignore_ascii_case("next"))
    })
}

/// Splits at the first `separator` that is not in quotes.
fn split_unquoted(text: &str, separator: char) -> (&str, &str) {
    let (mut is_quoted, mut is_escaped) = (false, false);
    for (at, c) in text.char_indices() {
        match c {
            _ if is_escaped => is_escaped = false,
            '\\' => is_escaped = is_quoted,
            '"' => is_quoted = !is_quoted,
            _ if c == separator && !is_quoted => return (&text[..at], &text[at + 1..]),
            _ => {}
        }
    }
    (text, "")
}
