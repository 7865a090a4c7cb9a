//! How a client reaches the master: by its socket, or from another host by its API.

use std::io::{self, Read};
use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use brine_http::Trust;
use brine_runtime::cli::{CommonFlags, UsageError};
use brine_runtime::config::{Paths, Settings};
use brine_runtime::ipc::Replies;
use brine_runtime::text;
use brine_wire::codec;
use serde::de::DeserializeOwned;
use ureq::http::{HeaderValue, Response, Uri};

use crate::api::request::Request;
use crate::http::tunnel::{FRAMES, PATH, RELEASE, RELEASE_HEADER};

const DAEMON: &str = "brine-master";

/// A master sends a keep-alive four times as often, so after this long it is taken to be gone.
const SILENCE_TIMEOUT: Duration = Duration::from_secs(60);

/// The most that is read of a token's file, or of a refusal.
const MAX_TEXT_BYTES: u64 = 64 << 10;

/// Each flag names it, since `next_help_heading` would also cover the flags that follow.
const HEADING: &str = "From another host";

#[derive(clap::Args)]
pub(super) struct RemoteFlags {
    /// Use the API at this URL, with the token in $BRINE_TOKEN or in --token-file [default:
    /// $BRINE_URL, unless -c is given]
    #[arg(long, help_heading = HEADING)]
    url: Option<String>,
    /// A file that holds the token [default: $BRINE_TOKEN_FILE]
    #[arg(long, help_heading = HEADING, value_name = "FILE")]
    token_file: Option<PathBuf>,
    /// Trust the authorities in this PEM file, and not the system's [default: $BRINE_CA_FILE]
    #[arg(long, help_heading = HEADING, value_name = "FILE")]
    ca_file: Option<PathBuf>,
    /// Trust only the certificate with this SHA-256 fingerprint, which the master logs as it starts
    /// [default: $BRINE_FINGERPRINT]
    #[arg(long, help_heading = HEADING, value_name = "HEX", conflicts_with = "ca_file")]
    fingerprint: Option<String>,
}

#[derive(Clone)]
pub(super) enum Connection {
    Socket(PathBuf),
    Api(Api),
}

#[derive(Clone)]
pub(super) struct Api {
    url: String,
    authorization: HeaderValue,
    agent: ureq::Agent,
}

impl RemoteFlags {
    /// Checks the flags and reads their files. Nothing is sent yet.
    pub(super) fn connection(
        &self,
        common: &CommonFlags,
        settings: &Settings,
    ) -> Result<Connection> {
        // Whoever names a configuration directory means its master, whatever the environment says.
        let by_default = || variable("BRINE_URL").filter(|_| common.config_dir.is_none());
        let Some(url) = self.url.clone().or_else(by_default) else {
            if self.token_file.is_some() || self.ca_file.is_some() || self.fingerprint.is_some() {
                bail!(UsageError("--token-file, --ca-file and --fingerprint need --url".into()));
            }
            return Ok(Connection::Socket(Paths::new(settings)?.sockets));
        };
        let (ca_file, fingerprint) = match (&self.ca_file, &self.fingerprint) {
            (None, None) => {
                (variable("BRINE_CA_FILE").map(PathBuf::from), variable("BRINE_FINGERPRINT"))
            }
            (ca_file, fingerprint) => (ca_file.clone(), fingerprint.clone()),
        };
        let trust = match (&ca_file, &fingerprint) {
            (None, None) => Trust::System,
            (Some(path), None) => Trust::CaFile(path),
            (None, Some(fingerprint)) => Trust::Fingerprint(fingerprint),
            (Some(_), Some(_)) => {
                bail!(UsageError("set BRINE_CA_FILE or BRINE_FINGERPRINT, and not both".into()))
            }
        };
        let url = base_url(&url, !matches!(trust, Trust::System))?;
        let (authorization, agent) = (self.authorization()?, brine_http::agent(trust, None)?);
        Ok(Connection::Api(Api { url, authorization, agent }))
    }

    fn authorization(&self) -> Result<HeaderValue> {
        let sources = (&self.token_file, variable("BRINE_TOKEN_FILE"), variable("BRINE_TOKEN"));
        let (token, source) = match sources {
            (Some(path), ..) => (read_token(path)?, path.display().to_string()),
            (None, Some(path), None) => (read_token(Path::new(&path))?, path),
            (None, None, Some(token)) => (token, "BRINE_TOKEN".into()),
            (None, Some(_), Some(_)) => {
                bail!(UsageError("set BRINE_TOKEN or BRINE_TOKEN_FILE, and not both".into()))
            }
            (None, None, None) => bail!(UsageError(
                "the API needs a token: set BRINE_TOKEN, or name a file with --token-file; \
                 `brine-run token.create` makes one"
                    .into()
            )),
        };
        let token = token.trim();
        if token.is_empty() || !token.bytes().all(|byte| byte.is_ascii_graphic()) {
            bail!(UsageError(format!("{source} must hold a token, and nothing else")));
        }
        let mut header = HeaderValue::from_str(&format!("Bearer {token}"))?;
        header.set_sensitive(true);
        Ok(header)
    }
}

impl Connection {
    pub(super) fn send<Item: DeserializeOwned>(&self, request: &Request) -> Result<Replies<Item>> {
        match self {
            Self::Socket(dir) => Replies::request(DAEMON, dir, request),
            Self::Api(api) => Ok(Replies::from_stream(DAEMON, api.post(request)?)),
        }
    }

    pub(super) fn is_remote(&self) -> bool {
        matches!(self, Self::Api(_))
    }
}

impl Api {
    fn post(&self, request: &Request) -> Result<Box<dyn Read + Send>> {
        let post = self.agent.post(format!("{}{PATH}", self.url));
        let post = post.config().timeout_per_read(Some(SILENCE_TIMEOUT)).build();
        let post =
            post.header("authorization", &self.authorization).header(RELEASE_HEADER, RELEASE);
        let sent = post.content_type(FRAMES).send(&codec::encode(request)[..]);
        let response = sent.map_err(|error| self.describe_failure(error))?;
        if response.status().is_success() && response.body().mime_type() == Some(FRAMES) {
            return Ok(Box::new(ReplyReader(response.into_body().into_reader())));
        }
        Err(self.describe_refusal(response))
    }

    fn describe_failure(&self, error: ureq::Error) -> anyhow::Error {
        match brine_http::certificate_problem(&error) {
            Some(problem) => anyhow!(
                "the certificate of {} is not trusted, so the token was not sent: {problem}; \
                 --fingerprint takes the one that the master logs as it starts, and --ca-file the \
                 authority that signed it",
                self.url
            ),
            None => anyhow!("no answer from {}: {error}", self.url),
        }
    }

    fn describe_refusal(&self, mut response: Response<ureq::Body>) -> anyhow::Error {
        let (url, status) = (&self.url, response.status());
        let body = response.body_mut().with_config().limit(MAX_TEXT_BYTES).read_to_vec();
        let body = brine_wire::value::text::parse(body.unwrap_or_default()).unwrap_or_default();
        match body["error"]["message"].as_str() {
            Some(why) if status == 401 => anyhow!("{url} did not accept the token: {why}"),
            Some(why) if status != 404 => anyhow!("{url}: {why}"),
            _ => anyhow!("{url} answered {status}, and not as a Brine master's API does"),
        }
    }
}

/// Names the likely causes of a reply that ends early.
struct ReplyReader(ureq::BodyReader<'static>);

impl Read for ReplyReader {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.read(buffer).map_err(|error| {
            io::Error::other(format!("the connection was lost, or the token has ended ({error})"))
        })
    }
}

/// An empty variable counts as unset.
fn variable(name: &str) -> Option<String> {
    let value = std::env::var_os(name).filter(|value| !value.is_empty())?;
    Some(value.to_string_lossy().into_owned())
}

/// Checks the URL, and removes its final slash. No error repeats it, since it may hold a password.
fn base_url(text: &str, has_chosen_trust: bool) -> Result<String, UsageError> {
    let refuse = |why: &str| Err(UsageError(format!("the master's URL {why}")));
    let uri = text.trim().parse::<Uri>().unwrap_or_default();
    let (Some(scheme @ ("http" | "https")), Some(authority)) = (uri.scheme_str(), uri.authority())
    else {
        return refuse("must be like https://master.example.org:8000");
    };
    if authority.as_str().contains('@') || uri.query().is_some() {
        return refuse("cannot have a user, a password or a query");
    }
    if scheme == "http" && has_chosen_trust {
        return refuse("must start with https://, or no certificate would be checked");
    }
    let host = authority.host().trim_matches(['[', ']']);
    let is_loopback = host == "localhost" || host.parse().is_ok_and(|it: IpAddr| it.is_loopback());
    if scheme == "http" && !is_loopback {
        tracing::warn!("the master's URL starts with http://, so the token is not encrypted");
    }
    Ok(format!("{scheme}://{authority}{}", uri.path().trim_end_matches('/')))
}

fn read_token(path: &Path) -> Result<String> {
    let read = || {
        let mut bytes = Vec::new();
        std::fs::File::open(path)?.take(MAX_TEXT_BYTES).read_to_end(&mut bytes)?;
        anyhow::ensure!((bytes.len() as u64) < MAX_TEXT_BYTES, "it is too large to be a token");
        Ok(text::decode(&bytes)?)
    };
    read().with_context(|| format!("cannot read the token in {}", path.display()))
}
