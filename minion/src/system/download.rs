//! Brings the source of a file, a package or a key from where a URL says.

use std::fs::File;
use std::os::fd::AsRawFd;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use brine_common::tree::Content;
use brine_common::url::{Url, shown};
use brine_common::{python, stored};
use brine_wire::Call;
use brine_wire::value::Value;

use crate::filesystem::pour;
use crate::functions::{Tool, Work};

/// No `.curlrc`, no other protocol, and an end to a transfer that has stalled.
const CURL: &str = "--disable --silent --show-error --fail --globoff --proto =http,https \
    --connect-timeout 60 --speed-limit 1 --speed-time 120 --config -";

const MOST_REDIRECTS: usize = 30;

pub(crate) fn is_on_the_web(url: &str) -> bool {
    ["https://", "http://"].iter().any(|scheme| url.starts_with(scheme))
}

/// `url` is `salt://`, `http://`, `https://`, `file://` or an absolute path.
pub(crate) fn download(work: &Work, url: &str, file: &Path) -> Result<()> {
    let open = |path: &str| Ok(Content::File(File::open(path)?));
    let content = match url.strip_prefix("file://").unwrap_or(url) {
        path if path.starts_with('/') => open(path),
        _ if is_on_the_web(url) => fetch(work, url, true),
        _ if url.starts_with("salt://") => {
            let args = vec![Value::from(url).into()];
            let call = Call { function: "cp.cache_file".into(), args, ..Call::default() };
            work.call(&call).and_then(|cached| open(&python::text(&cached.value)))
        }
        _ => bail!("{:?} is no salt, http or https URL, nor a path", shown(url)),
    };
    content.and_then(|it| save(&it, file)).with_context(|| format!("cannot get {}", shown(url)))
}

pub(crate) fn save(content: &Content, file: &Path) -> Result<()> {
    pour(content, &mut File::create(file)?)
}

/// Downloads into a file that has no name, so that a crash leaves nothing of it.
///
/// Redirects are followed here, since curl cannot be told to allow http only until it meets https.
pub(crate) fn fetch(work: &Work, url: &str, verify_ssl: bool) -> Result<Content> {
    let data = &work.host.config.paths.data;
    stored::private_dir(data)?;
    let (file, mut url) = (tempfile::tempfile_in(data)?, url.to_owned());
    for _ in 0..=MOST_REDIRECTS {
        file.set_len(0)?;
        match request(work, &url, verify_ssl, &file)? {
            Some(location) => url = redirected(&url, &location)?,
            None => return Ok(Content::File(file)),
        }
    }
    bail!("it redirects more than {MOST_REDIRECTS} times")
}

/// Answers with the target of a redirect, or `None` once `file` has the content. The URL may hold a
/// password, and is kept off the command line.
fn request(work: &Work, url: &str, verify_ssl: bool, file: &File) -> Result<Option<String>> {
    ensure!(!url.contains(char::is_control), "the URL has a control character");
    // curl would quote a part of the password as the port or the host.
    ensure!(
        Url::split(url).is_some_and(|url| url.has_valid_port()),
        "the URL has no valid port; in a password, write `/`, `?` and `#` as %2F, %3F and %23"
    );
    let quoted = url.replace('\\', r"\\").replace('"', "\\\"").replace(' ', "%20");
    let curl = Tool::new("curl")
        .dies_with_parent()
        .args(CURL.split_whitespace())
        .args((!verify_ssl).then_some("--insecure"))
        .args(["--write-out", "%{http_code} %{redirect_url}"])
        .args(["--output", &format!("/proc/{}/fd/{}", std::process::id(), file.as_raw_fd())])
        .stdin(format!("url = \"{quoted}\"\n"));
    let ran = work.run(curl)?;
    ensure!(ran.succeeded(), "curl failed with status {}: {}", ran.verdict, ran.stderr);
    match ran.stdout.split_once(' ').unwrap_or((&ran.stdout, "")) {
        (status, _) if status.starts_with('2') => Ok(None),
        (status, "") => bail!("the server answered with the status {status}"),
        (_, location) => Ok(Some(location.into())),
    }
}

/// The URL to ask next. A user and password go along only to the same scheme, host and port.
fn redirected(from: &str, location: &str) -> Result<String> {
    let (from, to) =
        Url::split(from).zip(Url::split(location)).context("it redirects to no URL")?;
    let is = |url: &Url<'_>, scheme: &str| url.scheme.eq_ignore_ascii_case(scheme);
    ensure!(
        is(&to, "https") || is(&to, "http") && is(&from, "http"),
        "it redirects from {} to {}, which is not followed",
        from.scheme,
        to.scheme
    );
    let is_same_site = is(&to, from.scheme) && to.host.eq_ignore_ascii_case(from.host);
    Ok(match from.credentials.filter(|_| is_same_site && to.credentials.is_none()) {
        Some(credentials) => format!("{}://{credentials}@{}{}", to.scheme, to.host, to.rest),
        None => location.into(),
    })
}
