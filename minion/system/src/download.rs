//! Downloads a file source, a package or a key from a URL.

use std::fs::File;
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use brine_runtime::storage;
use brine_runtime::url::{Url, redact};
use brine_sls::tree::Content;

use crate::Exec;
use crate::command::SystemCommand;
use crate::filesystem::{Access, PathAt, PathLock, SymlinkMode, copy_content, write_atomically};

/// Ignores `.curlrc`, allows only HTTP and HTTPS, and aborts a stalled transfer.
const CURL_ARGS: &str = "--disable --silent --show-error --fail --globoff --proto =http,https \
    --connect-timeout 60 --speed-limit 1 --speed-time 120 --dump-header - --config -";

const MAX_REDIRECTS: usize = 30;

/// A longer name does not fit in a directory.
const MAX_NAME_BYTES: usize = 255;

enum Response {
    /// The content is in the file, and may have an ETag.
    Content(Option<String>),
    NotModified,
    Redirect(String),
}

/// A check of a file's content, such as a comparison with a checksum.
pub type Verify<'a> = &'a dyn Fn(&Content) -> Result<()>;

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
pub fn fetch(ctx: &dyn Exec, url: &str, verify_ssl: bool) -> Result<Content> {
    Ok(fetch_if_changed(ctx, url, verify_ssl, None)?.context("the server sent nothing")?.0)
}

/// Where [`cache`] keeps a URL's content. The path has the file's name and nothing else of the URL,
/// which may contain secrets.
pub fn cache_path(ctx: &dyn Exec, url: &str) -> PathBuf {
    let site_and_path = Url::split(url).map(|it| [it.scheme, it.host, it.rest].join(" "));
    let key = blake3::hash(site_and_path.as_deref().unwrap_or(url).as_bytes()).to_hex();
    let shown = redact(url);
    let name = shown
        .rsplit('/')
        .next()
        .filter(|name| !name.trim_matches('.').is_empty() && name.len() <= MAX_NAME_BYTES);
    ctx.data_dir().join("extrn_files").join(&key[..32]).join(name.unwrap_or("index"))
}

/// Downloads into the cache, and returns the path. A cached copy is used instead if it passes
/// `verify`, or with `use_etag` if the server says that it is current. A download that fails
/// `verify` is not kept.
pub fn cache(
    ctx: &dyn Exec,
    url: &str,
    verify_ssl: bool,
    use_etag: bool,
    verify: Option<Verify<'_>>,
) -> Result<PathBuf> {
    let path = cache_path(ctx, url);
    let etag_path = path.parent().unwrap_or(&path).with_extension("etag");
    let _lock = PathLock::acquire(ctx, &path, SymlinkMode::NoFollow)?;
    let cached = File::open(&path).ok().map(Content::File);
    if cached.as_ref().zip(verify).is_some_and(|(cached, verify)| verify(cached).is_ok()) {
        return Ok(path);
    }
    let sends_etag = use_etag && cached.is_some() && verify.is_none();
    let etag = std::fs::read_to_string(&etag_path).ok().filter(|_| sends_etag);
    let fetched = fetch_if_changed(ctx, url, verify_ssl, etag.as_deref());
    if let Some((content, etag)) =
        fetched.with_context(|| format!("cannot fetch {}", redact(url)))?
    {
        verify.map(|verify| verify(&content)).transpose()?;
        storage::private_dir(&ctx.data_dir().join("extrn_files"))?;
        PathAt::create_parents(&path, &Access::default())?;
        // The old ETag goes first, so that a crash cannot leave it with the new content.
        PathAt::resolve(&etag_path, SymlinkMode::NoFollow)?.remove()?;
        PathAt::resolve(&path, SymlinkMode::NoFollow)?.write(&content, &Access::default())?;
        etag.map(|etag| write_atomically(&etag_path, etag.as_bytes(), 0o600)).transpose()?;
    }
    Ok(path)
}

/// Returns the content and its ETag, or `None` if it still has `etag`.
///
/// Redirects are followed here, because curl has no option to allow http but forbid a redirect from
/// https to http.
fn fetch_if_changed(
    ctx: &dyn Exec,
    url: &str,
    verify_ssl: bool,
    etag: Option<&str>,
) -> Result<Option<(Content, Option<String>)>> {
    let data = ctx.data_dir();
    storage::private_dir(data)?;
    let (file, mut url) = (tempfile::tempfile_in(data)?, url.to_owned());
    for _ in 0..=MAX_REDIRECTS {
        file.set_len(0)?;
        match request(ctx, &url, verify_ssl, etag, &file)? {
            Response::Redirect(location) => url = redirect_url(&url, &location)?,
            Response::NotModified => return Ok(None),
            Response::Content(etag) => return Ok(Some((Content::File(file), etag))),
        }
    }
    bail!("it redirects more than {MAX_REDIRECTS} times")
}

/// Makes one request. The URL may contain a password, so it is kept off the command line.
fn request(
    ctx: &dyn Exec,
    url: &str,
    verify_ssl: bool,
    etag: Option<&str>,
    file: &File,
) -> Result<Response> {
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
        .args(
            etag.into_iter().flat_map(|it| ["--header".to_owned(), format!("If-None-Match: {it}")]),
        )
        .args(["--write-out", "\\n%{http_code} %{redirect_url}"])
        .args(["--output", &format!("/proc/{}/fd/{}", std::process::id(), file.as_raw_fd())])
        .stdin(format!("url = \"{quoted}\"\n"));
    let output = ctx.run(curl)?;
    ensure!(
        output.succeeded(),
        "curl failed with status {}: {}",
        output.function_retcode,
        output.stderr
    );
    let (headers, last) = output.stdout.rsplit_once('\n').unwrap_or(("", &output.stdout));
    match last.split_once(' ').unwrap_or((last, "")) {
        (status, _) if status.starts_with('2') => {
            let mut headers = headers.lines().rev().filter_map(|line| line.split_once(':'));
            let etag = headers.find(|it| it.0.eq_ignore_ascii_case("etag")).map(|it| it.1.trim());
            Ok(Response::Content(
                etag.filter(|it| !it.contains(char::is_control)).map(String::from),
            ))
        }
        ("304", _) if etag.is_some() => Ok(Response::NotModified),
        (status, "") => bail!("the server answered with the status {status}"),
        (_, location) => Ok(Response::Redirect(location.into())),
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
