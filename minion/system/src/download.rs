//! Downloads a file source, a package or a key from a URL.

use std::fs::File;
use std::os::fd::AsRawFd;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use brine_runtime::storage;
use brine_runtime::url::{Url, redact};
use brine_sls::tree::Content;

use crate::Exec;
use crate::command::SystemCommand;
use crate::filesystem::copy_content;

/// Ignores `.curlrc`, allows only HTTP and HTTPS, and aborts a stalled transfer.
const CURL_ARGS: &str = "--disable --silent --show-error --fail --globoff --proto =http,https \
    --connect-timeout 60 --speed-limit 1 --speed-time 120 --config -";

const MAX_REDIRECTS: usize = 30;

pub fn is_http_url(url: &str) -> bool {
    ["https://", "http://"].iter().any(|scheme| url.starts_with(scheme))
}

/// `url` is `salt://`, `http://`, `https://`, `file://` or an absolute path.
pub fn download(ctx: &dyn Exec, url: &str, file: &Path) -> Result<()> {
    let open = |path: &Path| Ok(Content::File(File::open(path)?));
    let content = match url.strip_prefix("file://").unwrap_or(url) {
        path if path.starts_with('/') => open(path.as_ref()),
        _ if is_http_url(url) => fetch(ctx, url, true),
        _ if url.starts_with("salt://") => ctx.fetch(url).and_then(|cached| open(&cached)),
        _ => bail!("{:?} is not a salt, http or https URL, or an absolute path", redact(url)),
    };
    content.and_then(|it| save(&it, file)).with_context(|| format!("cannot get {}", redact(url)))
}

pub fn save(content: &Content, file: &Path) -> Result<()> {
    copy_content(content, &mut File::create(file)?)
}

/// Downloads into an anonymous file, so that a crash leaves nothing behind.
///
/// Redirects are followed here, because curl has no option to allow http but forbid a redirect from
/// https to http.
pub fn fetch(ctx: &dyn Exec, url: &str, verify_ssl: bool) -> Result<Content> {
    let data = ctx.data_dir();
    storage::private_dir(data)?;
    let (file, mut url) = (tempfile::tempfile_in(data)?, url.to_owned());
    for _ in 0..=MAX_REDIRECTS {
        file.set_len(0)?;
        match request(ctx, &url, verify_ssl, &file)? {
            Some(location) => url = redirect_url(&url, &location)?,
            None => return Ok(Content::File(file)),
        }
    }
    bail!("it redirects more than {MAX_REDIRECTS} times")
}

/// Makes one request. Returns the redirect target, or `None` once `file` has the content. The URL
/// may contain a password, so it is kept off the command line.
fn request(ctx: &dyn Exec, url: &str, verify_ssl: bool, file: &File) -> Result<Option<String>> {
    ensure!(!url.contains(char::is_control), "the URL has a control character");
    // curl's error would quote part of the password as the port or the host.
    ensure!(
        Url::split(url).is_some_and(|url| url.has_valid_port()),
        "the URL has no valid port; in a password, write `/`, `?` and `#` as %2F, %3F and %23"
    );
    let quoted = url.replace('\\', r"\\").replace('"', "\\\"").replace(' ', "%20");
    let curl = SystemCommand::new("curl")
        .dies_with_parent()
        .args(CURL_ARGS.split_whitespace())
        .args((!verify_ssl).then_some("--insecure"))
        .args(["--write-out", "%{http_code} %{redirect_url}"])
        .args(["--output", &format!("/proc/{}/fd/{}", std::process::id(), file.as_raw_fd())])
        .stdin(format!("url = \"{quoted}\"\n"));
    let output = ctx.run(curl)?;
    ensure!(
        output.succeeded(),
        "curl failed with status {}: {}",
        output.function_retcode,
        output.stderr
    );
    match output.stdout.split_once(' ').unwrap_or((&output.stdout, "")) {
        (status, _) if status.starts_with('2') => Ok(None),
        (status, "") => bail!("the server answered with the status {status}"),
        (_, location) => Ok(Some(location.into())),
    }
}

/// Returns the next URL to request. Credentials are carried over only to the same scheme, host and
/// port.
pub(crate) fn redirect_url(from: &str, location: &str) -> Result<String> {
    let (from, to) =
        Url::split(from).zip(Url::split(location)).context("it redirects to an invalid URL")?;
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
