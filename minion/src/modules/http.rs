//! `http.*`

use anyhow::Result;
use brine_runtime::arguments::Keywords;
use brine_system::http::Request;

use crate::exec::functions;

functions! {
    /// Sends an HTTP request. Returns `body`, and `error` if there is no answer or its status is not
    /// a success. It takes Salt's keywords, such as `method`, `params`, `data`, `header_dict`,
    /// `username`, `password`, `verify_ssl`, `status`, `headers`, `text` and `decode`.
    "http.query"(ctx, url: String, kwargs: Keywords) {
        request("http.query", kwargs)?.send(ctx, &url)
    }

    /// Repeats http.query every `request_interval` seconds until it succeeds, for `wait_for` seconds
    /// at most. The default is 300.
    "http.wait_for_successful_query"(ctx, url: String, wait_for: Option<f64>, kwargs: Keywords) {
        let mut request = request("http.wait_for_successful_query", kwargs)?;
        request.repeat(ctx, &url, wait_for.unwrap_or(300.0), &|result| result.get("error").is_none())
    }
}

fn request(function: &str, Keywords(given): Keywords) -> Result<Request> {
    let (request, ignored) = Request::bind(function, given)?;
    for name in ignored {
        tracing::warn!("{function}: the argument `{name}` has no effect, and was ignored");
    }
    Ok(request)
}
