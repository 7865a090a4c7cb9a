//! `http.query` as a function and as a state.

use serde_json::json;

use super::with_server;

const SITE: &str = "http://127.0.0.1:8000";

#[test]
fn a_request_is_sent_as_given_and_its_secrets_stay_on_its_site() {
    let Some(host) = with_server() else { return };
    let secrets = r#"decode=True username=me password=word header_dict={"X-Token":"t"}"#;
    let query = |rest: &str| format!("http.query {SITE}{rest}");
    host.assert_answers(&[
        (
            &query(&format!(r#"/echo method=POST params={{"a":"b&c"}} data=@/etc/passwd status=True headers=True {secrets}"#)),
            json!({
                "status": 200,
                "headers": {"Content-Type": "application/json"},
                "dict": {"method": "POST", "path": "/echo?a=b%26c", "data": "@/etc/passwd", "login": true, "token": "t"},
            }),
        ),
        (&query(&format!("/to//echo method=POST data=x {secrets}")), json!({"dict": {"method": "GET", "token": "t"}})),
        (&query(&format!("/to/http://localhost:8000/echo {secrets}")), json!({"dict": {"login": false, "token": null}})),
        (&query("/private/x"), json!({"status": 401, "error": "HTTP 401: Unauthorized", "body": "no"})),
        (&query("/server.py method=HEAD status=True"), json!({"status": 200, "body": ""})),
        ("http.query http://127.0.0.1:8001 status=True", json!({"status": 0})),
    ]);

    host.sh(": > /tmp/asked");
    let state = |function: &str, arguments: &str| {
        format!("http.{function} name: '{SITE}/late', {arguments}")
    };
    let waits = state(
        "wait_for_successful_query",
        r"match: 'ready \d+', match_type: pcre, request_interval: 0.01, ssl: true",
    );
    assert_eq!(host.apply(&waits, true)["result"], json!(null));
    host.assert_all_fail(&[
        (&state("query", "status: 200"), "The status is 503"),
        (&state("query", "verify_ssl: false"), "`match` or `status` is required"),
        (&state("query", r#"status: 200, header_dict: {a: "b\nc: d"}"#), "must be one line"),
        (&state("query", "status: 200, cookies: true"), "`cookies` is not supported"),
        ("http.query name: 'file:///etc/passwd', match: root", "not an http or https URL"),
        ("http.wait_for_successful_query name: 'http://127.0.0.1:8001', status: 200, wait_for: 0.1", "connect"),
    ]);
    let done = host.apply(&waits, false);
    assert!(done["result"] == true && done["warnings"].to_string().contains("`ssl`"), "{done:#}");
    assert_eq!(host.sh("wc -l < /tmp/asked"), "3");
    let saves = format!("status: 200, test_url: '{SITE}/echo', text_out: /tmp/saved");
    let predicted = host.apply(&state("query", &saves), true);
    assert!(predicted["comment"].to_string().contains("as expected"), "{predicted:#}");
    host.sh("test ! -e /tmp/saved");
    assert_eq!(
        host.apply(&state("query", "status: [204, 200], status_type: list"), false)["result"],
        true
    );
}
