//! What protects a browser's session, and the files of a web application.

use brine_harness::{Api, Fleet, write_tree};
use serde_json::json;

use super::master;

#[test]
fn a_cookie_holds_only_for_the_own_origin_and_only_the_application_is_served() {
    let fleet = Fleet::new();
    let site = fleet.dir().join("site");
    write_tree(&site, [("index.html", "<p>app"), ("static/a b.js", "1"), ("static/.git/x", "2")]);
    std::os::unix::fs::symlink("../index.html", site.join("static/link")).unwrap();
    let options = json!({
        "app": site.join("index.html"), "static": site.join("static"),
        "cors_origin": "https://friend.test", "trusted_proxies": ["127.0.0.0/8"],
        "authorized_ips": ["127.0.0.0/8", "192.0.2.1"],
    });
    let master = master(&fleet, json!({"api": options}));
    let stranger = Api::of(&master);

    let credentials = json!({"username": "admin", "password": Api::PASSWORD, "eauth": "file"});
    let proxied = stranger.with_header("X-Forwarded-Proto", "https");
    let login = proxied.post("/login", &credentials).ok();
    let (cookie, attributes) = login.header("Set-Cookie").unwrap().split_once("; ").unwrap();
    assert!(attributes.ends_with("; Path=/; HttpOnly; SameSite=Strict; Secure"), "{attributes}");
    assert_eq!(login.header("Cache-Control"), Some("no-store"));
    let browser = stranger.with_header("Cookie", &format!("other=é; {cookie}"));

    let other_port = format!("http://{}:1", stranger.address.ip());
    let status = json!({"client": "runner", "fun": "status"});
    for (name, value, expected) in [
        ("Origin", &*stranger.url(), 200),
        ("Sec-Fetch-Site", "same-origin", 200),
        ("Origin", &other_port, 403),
        ("Origin", "null", 403),
        ("Origin", "https://friend.test", 403),
        ("Referer", "http://evil.test/page", 403),
        ("Sec-Fetch-Site", "same-site", 403),
        ("Sec-Fetch-Site", "cross-site", 403),
    ] {
        let page = browser.with_header(name, value);
        assert_eq!(page.call(status.clone()).status, expected, "{name}: {value}");
        assert_eq!(page.stream("/events").status, expected, "{name}: {value}");
        let sets_cookie = page.post("/login", &credentials).ok().header("Set-Cookie").is_some();
        assert_eq!(sets_cookie, expected == 200, "{name}: {value}");
    }
    for (origin, allowed) in [("https://friend.test", true), ("https://evil.test", false)] {
        let preflight = stranger.with_header("Origin", origin).request("OPTIONS", "/", b"");
        assert_eq!(preflight.header("Access-Control-Allow-Origin"), allowed.then_some(origin));
        assert_eq!(preflight.header("Access-Control-Allow-Credentials"), None);
    }

    // Only the last entry is the trusted proxy's own.
    let forwarded =
        |chain: &str| browser.with_header("X-Forwarded-For", chain).call(status.clone());
    assert_eq!(forwarded("192.0.2.1, 192.0.2.2").status, 403);
    assert_eq!(forwarded("192.0.2.2, 192.0.2.1").status, 200);
    master.wait_for_answer(&["audit.list"], |entries| {
        entries.as_array().unwrap().iter().any(|entry| entry["from"] == "192.0.2.1")
    });

    assert_eq!(stranger.get("/").ok().json()["return"], "Welcome");
    assert_eq!(stranger.with_header("Accept", "text/html,*/*").get("/").ok().body, "<p>app");
    assert_eq!(stranger.get("/app/page").ok().header("X-Frame-Options"), Some("DENY"));
    let script = stranger.get("/static/a%20b.js").ok();
    assert_eq!(script.header("Content-Type"), Some("text/javascript; charset=utf-8"));
    let absolute = site.join("index.html").display().to_string();
    for name in ["../index.html", "..%2Findex.html", ".git/x", "link", "none", "%00", &absolute] {
        assert_eq!(stranger.get(&format!("/static/{name}")).status, 404, "{name}");
    }
}
