//! Serves a web application, such as SaltGUI, from the files that `app`, `static` and `favicon` name.

use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use axum::Router;
use axum::body::{Body, Bytes};
use axum::extract;
use axum::http::header;
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use brine_runtime::daemon::blocking;
use futures_util::stream;

use super::error::HttpError;
use super::settings::ApiSettings;
use super::state::Http;

const PIECE_BYTES: u64 = 32 << 10;

/// Applications use inline styles and `eval`, so the policy cannot be stricter.
const POLICY: &str = "frame-ancestors 'none'; object-src 'none'; base-uri 'self'";

pub(super) fn routes(settings: &ApiSettings) -> Router<Http> {
    let mut router = Router::new();
    if let Some(app) = settings.app.clone() {
        let page = get(move || serve(app));
        router = router
            .route(&settings.app_path, page.clone())
            .route(&format!("{}/{{*rest}}", settings.app_path), page);
    }
    if let Some(icon) = settings.favicon.clone() {
        router = router.route("/favicon.ico", get(move || serve(icon)));
    }
    if let Some(root) = settings.static_dir.clone() {
        let file = move |extract::Path(name): extract::Path<String>| async move {
            serve(blocking(move || find(&root, &name)).await.ok_or_else(no_such_file)?).await
        };
        router = router.route(&format!("{}/{{*name}}", settings.static_path), get(file));
    }
    router
}

pub(super) async fn serve(path: PathBuf) -> Result<Response, HttpError> {
    let content_type = content_type(&path);
    // Opening a pipe would block.
    let file = blocking(move || path.is_file().then(|| File::open(&path).ok()).flatten()).await;
    let pieces = stream::try_unfold(file.ok_or_else(no_such_file)?, |file| {
        blocking(move || {
            let mut piece = Vec::new();
            (&file).take(PIECE_BYTES).read_to_end(&mut piece)?;
            io::Result::Ok((!piece.is_empty()).then(|| (Bytes::from(piece), file)))
        })
    });
    let headers = [(header::CONTENT_TYPE, content_type), (header::CONTENT_SECURITY_POLICY, POLICY)];
    Ok((headers, Body::from_stream(pieces)).into_response())
}

/// Anyone may ask, so this finds no hidden file, such as those of `.git`, and follows no link out
/// of `root`.
fn find(root: &Path, name: &str) -> Option<PathBuf> {
    if name.split('/').any(|part| part.is_empty() || part.starts_with('.')) {
        return None;
    }
    let root = root.canonicalize().ok()?;
    root.join(name).canonicalize().ok().filter(|path| path.starts_with(&root))
}

fn no_such_file() -> HttpError {
    HttpError::not_found("there is no such file")
}

fn content_type(path: &Path) -> &'static str {
    match path.extension().and_then(|it| it.to_str()).unwrap_or_default() {
        "css" => "text/css; charset=utf-8",
        "gif" => "image/gif",
        "htm" | "html" => "text/html; charset=utf-8",
        "ico" => "image/x-icon",
        "jpeg" | "jpg" => "image/jpeg",
        "js" | "mjs" => "text/javascript; charset=utf-8",
        "json" | "map" => "application/json",
        "png" => "image/png",
        "svg" => "image/svg+xml",
        "txt" => "text/plain; charset=utf-8",
        "wasm" => "application/wasm",
        "webp" => "image/webp",
        "woff2" => "font/woff2",
        _ => "application/octet-stream",
    }
}
