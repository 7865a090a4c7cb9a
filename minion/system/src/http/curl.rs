//! Sends a request with curl, and follows its redirects. All that may be secret goes to curl's
//! standard input, and only to the site that was asked for.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Write;
use std::os::fd::AsRawFd;

use anyhow::{Context, Result, ensure};
use brine_runtime::storage;
use brine_runtime::url::Url;
use brine_sls::tree::Content;

use super::Request;
use crate::Exec;
use crate::command::SystemCommand;
use crate::download::redirect_url;
use crate::filesystem::read_all;

/// Salt's defaults.
pub(super) const CONNECT_SECONDS: f64 = 20.0;
const REQUEST_SECONDS: f64 = 3600.0;
const MAX_REDIRECTS: usize = 5;

/// Ignores `.curlrc`, and prints the headers and then where they redirect to.
const CURL_ARGS: &str = "--disable --silent --show-error --globoff --proto =http,https --compressed \
    --max-filesize 67108864 --dump-header - --write-out >%{redirect_url} --config -";

pub(super) struct Response {
    pub(super) status: u16,
    pub(super) reason: String,
    /// The names are capitalized, as in `Content-Type`.
    pub(super) headers: BTreeMap<String, String>,
    pub(super) body: Vec<u8>,
    location: String,
}

/// The inner error says why there is no answer.
pub(super) fn send(
    ctx: &dyn Exec,
    request: &Request,
    url: &str,
) -> Result<Result<Response, String>> {
    let mut method = request.method.as_deref().unwrap_or("GET").to_uppercase();
    ensure!(
        !method.is_empty() && method.chars().all(|c| c.is_ascii_uppercase() || c == '-'),
        "{method:?} is not an HTTP method"
    );
    let site =
        |url: &str| Url::split(url).map(|it| format!("{}://{}", it.scheme, it.host).to_lowercase());
    let (first_site, mut url, mut body) = (site(url), url.to_owned(), request.body()?);
    for _ in 0..=MAX_REDIRECTS {
        let is_trusted = site(&url) == first_site;
        let response = match send_once(ctx, request, &method, &url, body.as_deref(), is_trusted)? {
            Ok(it) if [301, 302, 303, 307, 308].contains(&it.status) && !it.location.is_empty() => {
                it
            }
            other => return Ok(other),
        };
        if response.status == 303 && method != "HEAD" || response.status < 303 && method == "POST" {
            (method, body) = ("GET".into(), None);
        }
        url = match redirect_url(&url, &response.location) {
            Ok(next) if body.is_none() || site(&next) == first_site => next,
            Ok(_) => return Ok(Err("it redirects the request's data to another site".into())),
            Err(error) => return Ok(Err(error.to_string())),
        };
    }
    Ok(Err(format!("it redirects more than {MAX_REDIRECTS} times")))
}

fn send_once(
    ctx: &dyn Exec,
    request: &Request,
    method: &str,
    url: &str,
    body: Option<&[u8]>,
    is_trusted: bool,
) -> Result<Result<Response, String>> {
    // curl's error would quote part of a password as the port or the host.
    ensure!(Url::split(url).is_some_and(|url| url.has_valid_port()), "the URL has no valid port");
    storage::private_dir(ctx.data_dir())?;
    let (mut input, output) =
        (tempfile::tempfile_in(ctx.data_dir())?, tempfile::tempfile_in(ctx.data_dir())?);
    input.write_all(body.unwrap_or_default())?;
    let path = |file: &File| format!("/proc/{}/fd/{}", std::process::id(), file.as_raw_fd());
    let mut options = vec![
        ("url", url.replace(' ', "%20")),
        ("output", path(&output)),
        (
            "user-agent",
            request.agent.clone().unwrap_or(concat!("Brine/", env!("CARGO_PKG_VERSION")).into()),
        ),
        (
            "connect-timeout",
            request.opts.http_connect_timeout.unwrap_or(CONNECT_SECONDS).to_string(),
        ),
        ("max-time", request.opts.http_request_timeout.unwrap_or(REQUEST_SECONDS).to_string()),
    ];
    options.extend((method != "HEAD").then(|| ("request", method.to_owned())));
    let has_body = body.is_some() || ["POST", "PUT", "PATCH"].contains(&method);
    options.extend(has_body.then(|| ("data-binary", format!("@{}", path(&input)))));
    options.extend(request.ca_bundle.clone().map(|path| ("cacert", path)));
    if is_trusted {
        options.extend(request.header_lines()?.into_iter().map(|line| ("header", line)));
        options.extend(["cert", "key"].into_iter().zip(request.cert.0.iter().cloned()));
        let login = match (&request.auth[..], &request.username) {
            ([user, password], _) => Some((user.expose(), password.expose())),
            (_, Some(user)) => {
                Some((&**user, request.password.as_ref().map_or("", |it| it.expose())))
            }
            _ => None,
        };
        options.extend(login.map(|(user, password)| ("user", format!("{user}:{password}"))));
    }
    let mut config = String::new();
    for (name, value) in options {
        ensure!(!value.contains(['\r', '\n', '\0']), "the request's {name} has a line break");
        config += &format!("{name} = \"{}\"\n", value.replace('\\', r"\\").replace('"', "\\\""));
    }
    let curl = SystemCommand::new("curl")
        .dies_with_parent()
        .args(CURL_ARGS.split_whitespace())
        .args((request.verify_ssl == Some(false)).then_some("--insecure"))
        .args((method == "HEAD").then_some("--head"));
    let printed = ctx.run(curl.stdin(config))?;
    if !printed.succeeded() {
        return Ok(Err(printed.stderr));
    }
    // With `--head`, curl writes the headers as the body.
    let body = if method == "HEAD" { Vec::new() } else { read_all(&Content::File(output))? };
    parse(&printed.stdout, body).context("curl printed no status").map(Ok)
}

fn parse(printed: &str, body: Vec<u8>) -> Option<Response> {
    let (head, location) = printed.rsplit_once("\n>")?;
    // A proxy's answer, or `100 Continue`, may precede the one that counts.
    let mut lines = head.rsplit_once("\nHTTP/").map_or(head, |(_, last)| last).lines();
    let mut words = lines.next()?.trim().splitn(3, ' ').skip(1);
    let (status, reason) = (words.next()?.parse().ok()?, words.next().unwrap_or("Unknown").into());
    let mut headers = BTreeMap::<String, String>::new();
    for (name, value) in lines.filter_map(|line| line.split_once(':')) {
        let mut name = name.to_lowercase();
        for start in
            Vec::from_iter([0].into_iter().chain(name.match_indices('-').map(|it| it.0 + 1)))
        {
            name.get_mut(start..=start).into_iter().for_each(str::make_ascii_uppercase);
        }
        let joined = headers.entry(name).or_default();
        joined.extend([if joined.is_empty() { "" } else { "," }, value.trim()]);
    }
    Some(Response { status, reason, headers, body, location: location.into() })
}
