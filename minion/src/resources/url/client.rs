//! Gets pages with curl, with retries and redirects. The headers and the credentials go only to the
//! origin of the source's URL, and are never on a command line or on disk.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::AsRawFd;
use std::path::Path;
use std::process::{Command, ExitStatus};
use std::time::{Duration, Instant};

use brine_runtime::config::Secret;
use brine_runtime::process::{BlockingChild, describe_exit, which};
use brine_runtime::storage;
use nix::sys::memfd::{MFdFlags, memfd_create};

use super::UrlSource;
use super::address::Address;
use super::headers::{hide, is_public};
use super::response::Response;
use crate::resources::readers::error::ReadError;

/// Ignores `.curlrc`, allows only HTTP and HTTPS, and aborts a stalled transfer.
const CURL_ARGS: &str = "--disable --silent --show-error --globoff --proto =http,https \
    --connect-timeout 20 --speed-limit 1 --speed-time 120";

/// Sent unless `headers` has the name.
const DEFAULT_HEADERS: [(&str, &str); 3] = [
    ("Accept", "application/json, */*;q=0.5"),
    ("Accept-Encoding", "gzip"),
    ("User-Agent", concat!("Brine/", env!("CARGO_PKG_VERSION"))),
];

/// curl's statuses for a connection that fails, stalls or breaks.
const TRANSIENT_EXITS: [i32; 9] = [6, 7, 16, 18, 28, 52, 55, 56, 92];
const TRANSIENT_STATUSES: [u16; 6] = [408, 429, 500, 502, 503, 504];
const REDIRECTS: [u16; 5] = [301, 302, 303, 307, 308];

const MAX_ATTEMPTS: u32 = 5;
const MAX_REDIRECTS: usize = 10;

/// The delay before a retry starts here and doubles.
const MIN_RETRY_DELAY: Duration = Duration::from_millis(200);

/// A longer `Retry-After` fails the read, and delays the next one by up to [`MAX_RETRY_AFTER`].
const MAX_WAIT: Duration = Duration::from_secs(60);
const MAX_RETRY_AFTER: Duration = Duration::from_secs(3600);

/// A page is kept on disk while it is read.
const MAX_PAGE_BYTES: u64 = 4 << 30;

/// The requests of one read.
pub(super) struct Client<'a> {
    source: &'a UrlSource,
    headers: Vec<(&'a str, Secret)>,
    deadline: Instant,
}

impl<'a> Client<'a> {
    /// Reads the files of the headers.
    pub(super) fn new(source: &'a UrlSource) -> Result<Self, ReadError> {
        let mut headers = Vec::new();
        for (name, value) in &source.headers {
            headers.push((name.as_str(), value.read(name, &source.dir)?));
        }
        storage::private_dir(&source.scratch_dir).map_err(ReadError::Aborted)?;
        Ok(Self { source, headers, deadline: Instant::now() + source.timeout })
    }

    fn secrets(&self) -> impl Iterator<Item = &str> {
        let headers = self.headers.iter().filter(|(name, _)| !is_public(name));
        headers.map(|(_, value)| value).chain(&self.source.credentials).map(Secret::expose)
    }

    pub(super) fn has_secrets(&self) -> bool {
        self.secrets().next().is_some()
    }

    pub(super) fn hide_secrets(&self, message: &str) -> String {
        // The last word is the token of `Bearer TOKEN`, or the password.
        let tokens = self.secrets().filter_map(|it| it.rsplit([' ', ':']).next());
        hide(message, self.secrets().chain(tokens))
    }

    /// Returns a complete page, and the address that redirects led to.
    pub(super) fn get(&self, mut address: Address) -> Result<(Response, Address), ReadError> {
        let (home, mut is_trusted) = (&self.source.address.origin, true);
        for _ in 0..=MAX_REDIRECTS {
            is_trusted &= address.origin == *home;
            let response = self.get_with_retries(&address, is_trusted)?;
            match (response.status, response.header("location")) {
                (200 | 203, _) => return Ok((response, address)),
                (status, Some(location)) if REDIRECTS.contains(&status) => {
                    address = follow(&address, location, "its redirect")?;
                }
                (status, _) if is_trusted || !self.has_secrets() => {
                    return Err(ReadError::Message(describe_status(status)));
                }
                (status, _) => {
                    return Err(ReadError::Message(format!(
                        "{}, after a redirect away from {home} that dropped the headers and the \
                         credentials",
                        describe_status(status)
                    )));
                }
            }
            // The same server would answer as it does to a stranger, which may be with fewer
            // records.
            if self.has_secrets() && address.origin.host == home.host && address.origin != *home {
                return Err(ReadError::Message(
                    "it redirects to https; write that in `url`".into(),
                ));
            }
        }
        Err(ReadError::Message(format!("it redirects more than {MAX_REDIRECTS} times")))
    }

    fn get_with_retries(&self, address: &Address, is_trusted: bool) -> Result<Response, ReadError> {
        let mut attempts = 0;
        loop {
            let (why, retry_after) = match self.request(address, is_trusted)? {
                Ok(response) => {
                    let (status, retry_after) = (response.status, response.retry_after());
                    // GitHub limits the rate of requests with 403.
                    let is_limited = status == 403 && retry_after.is_some();
                    if !TRANSIENT_STATUSES.contains(&status) && !is_limited {
                        return Ok(response);
                    }
                    (describe_status(status), retry_after)
                }
                Err(why) => (why, None),
            };
            let wait = retry_after.unwrap_or_default().max(MIN_RETRY_DELAY * (1 << attempts));
            attempts += 1;
            if attempts == MAX_ATTEMPTS || wait > MAX_WAIT || Instant::now() + wait > self.deadline
            {
                return Err(match retry_after {
                    Some(wait) => ReadError::RetryAfter(wait.min(MAX_RETRY_AFTER), why),
                    None => ReadError::Message(why),
                });
            }
            std::thread::sleep(wait);
        }
    }

    /// Makes one request. The inner error is one that a retry may not have.
    fn request(
        &self,
        address: &Address,
        is_trusted: bool,
    ) -> Result<Result<Response, String>, ReadError> {
        let (mut config, mut head) = (memory_file()?, memory_file()?);
        config.write_all(self.config(address, is_trusted).as_bytes())?;
        let program = which(Path::new("curl"))
            .ok_or_else(|| ReadError::Message("curl is not installed".into()))?;
        let mut curl = Command::new(program);
        curl.args(CURL_ARGS.split_whitespace());
        curl.args(["--config", &path_of(&config), "--dump-header", &path_of(&head)]);
        if let Some(path) = &self.source.ca_file {
            curl.arg("--cacert").arg(path);
        }
        let mut curl = BlockingChild::spawn(curl)?;
        let mut body = tempfile::tempfile_in(&self.source.scratch_dir)?;
        let status = self.receive(&mut curl, &mut body)?;
        if !status.success() {
            let why = format!("curl failed: {}", describe_exit(status));
            let why = without_durations(&curl.stderr_tail().append_to(why));
            let is_transient = status.code().is_some_and(|it| TRANSIENT_EXITS.contains(&it));
            return if is_transient { Ok(Err(why)) } else { Err(ReadError::Message(why)) };
        }
        let mut dump = Vec::new();
        head.read_to_end(&mut dump)?;
        let response = Response::new(&String::from_utf8_lossy(&dump), body);
        response.map(Ok).ok_or_else(|| ReadError::Message("the answer has no status".into()))
    }

    /// The options that may be secret, in the format of curl's `--config`.
    fn config(&self, address: &Address, is_trusted: bool) -> String {
        let credentials = self.source.credentials.as_ref().filter(|_| is_trusted);
        let given = self.headers.iter().filter(|_| is_trusted);
        let mut headers = Vec::from_iter(given.map(|(name, value)| (*name, value.expose())));
        for default in DEFAULT_HEADERS {
            if !headers.iter().any(|(name, _)| name.eq_ignore_ascii_case(default.0)) {
                headers.push(default);
            }
        }
        let line = |option: &str, value: String| {
            format!("{option} = \"{}\"\n", value.replace('\\', r"\\").replace('"', "\\\""))
        };
        let url = line("url", address.expose(credentials.map(Secret::expose)));
        headers
            .iter()
            .fold(url, |all, (name, value)| all + &line("header", format!("{name}: {value}")))
    }

    /// Copies curl's output to `body`, until curl exits.
    fn receive(&self, curl: &mut BlockingChild, body: &mut File) -> Result<ExitStatus, ReadError> {
        let (mut block, mut size) = (vec![0; 64 << 10], 0);
        while Instant::now() < self.deadline {
            let length = curl.poll_read(&mut block)?;
            body.write_all(&block[..length])?;
            size += length as u64;
            if size > MAX_PAGE_BYTES {
                let why = format!("it has more than {} GiB", MAX_PAGE_BYTES >> 30);
                return Err(ReadError::Message(why));
            }
            if curl.has_closed_stdout()
                && let Some(status) = curl.try_wait()?
            {
                return Ok(status);
            }
        }
        let limit = self.source.timeout.as_secs_f64();
        Err(ReadError::Message(format!(
            "the read was stopped after {limit} s; `timeout` raises that limit"
        )))
    }
}

/// Resolves a redirect or a link to the next page, which `what` names.
pub(super) fn follow(from: &Address, link: &str, what: &str) -> Result<Address, ReadError> {
    let to = from.join(link).and_then(|to| match from.origin.is_https && !to.origin.is_https {
        true => Err("it leads from https to http"),
        false => Ok(to),
    });
    to.map_err(|why| ReadError::Message(format!("{what} is not followed: {why}")))
}

fn describe_status(status: u16) -> String {
    let hint = match status {
        401 => " (not authenticated; check `headers`)",
        429 => " (too many requests)",
        _ => "",
    };
    format!("the server answered with the status {status}{hint}")
}

/// Removes curl's `after 12 ms`, so that a failure that repeats is reported once.
fn without_durations(message: &str) -> String {
    let Some((before, rest)) = message.split_once(" after ") else { return message.into() };
    let rest = rest.trim_start_matches(|c: char| c.is_ascii_digit());
    let after = rest.strip_prefix(" ms").or(rest.strip_prefix(" milliseconds"));
    after.map_or(message.into(), |after| format!("{before}{after}"))
}

fn memory_file() -> io::Result<File> {
    Ok(memfd_create("curl", MFdFlags::MFD_CLOEXEC)?.into())
}

/// The path by which a child opens one of this process's files.
fn path_of(file: &File) -> String {
    format!("/proc/{}/fd/{}", std::process::id(), file.as_raw_fd())
}
