//! An OpenID Connect provider that is built on Authlib.

use std::process::{Command, Stdio};

use brine_harness::{Api, Fleet, Outcome, Server, program, repo_path, require, wait_until};
use brine_runtime::clock::Timestamp;
use serde_json::{Value, json};

use super::{api_settings, outcome, reconfigure, write_certificates};

struct Provider<'a> {
    fleet: &'a Fleet,
    issuer: String,
    _server: Server,
}

impl<'a> Provider<'a> {
    fn start(fleet: &'a Fleet) -> Option<Self> {
        let programs = program("brine").parent()?.with_file_name("api-clients").join("bin");
        require!(programs.join("oidc-provider-mock").exists(), "tests/install-api-clients");
        write_certificates(fleet);
        let (address, mut python) = (fleet.free_address(), Command::new(programs.join("python")));
        python.arg(repo_path("tests/e2e/src/signin/provider.py")).current_dir(fleet.dir());
        python.args([address.ip().to_string(), address.port().to_string()]).stderr(Stdio::null());
        let issuer = format!("https://{address}");
        Some(Self { fleet, issuer, _server: Server::start(python, address) })
    }

    fn settings(&self) -> Value {
        let rules = json!({"alice@example.org": ["test.ping"], "ops%": ["pkg.*"]});
        let mut settings = api_settings(self.fleet, "oidc", rules);
        settings["auth.oidc.issuer"] = json!(self.issuer);
        settings["auth.oidc.client_id"] = json!("brine");
        settings["auth.oidc.user_claim"] = json!("email");
        settings["auth.oidc.ca_file"] = json!(self.fleet.dir().join("ca.pem"));
        settings
    }

    fn curl(&self, url: &str, arguments: &[&str]) -> String {
        let mut curl = Command::new("curl");
        curl.args(["-sSf", "--noproxy", "*", "--cacert", "ca.pem", url]).args(arguments);
        Outcome::of(curl.current_dir(self.fleet.dir())).ok().stdout
    }

    /// A token for Alice, with some claims replaced. A null removes one.
    fn sign(&self, algorithm: &str, changes: Value) -> String {
        let mut claims = json!({
            "iss": self.issuer, "aud": "brine", "exp": now() + 600, "email": "alice@example.org",
        });
        let entries = claims.as_object_mut().unwrap();
        entries.extend(changes.as_object().unwrap().clone());
        entries.retain(|_, value| !value.is_null());
        self.curl(
            &format!("{}/sign?alg={algorithm}", self.issuer),
            &["--json", &claims.to_string()],
        )
    }

    /// Begins the flow at `api`, and submits the provider's form. Returns the browser's cookie and
    /// the callback's path. `edit` may change the URL on the way.
    fn authorize(&self, api: &Api, form: &str, edit: fn(&str) -> String) -> (String, String) {
        let start = api.get("/login/oidc");
        let cookie = start.header("Set-Cookie").unwrap();
        assert!(cookie.starts_with("__Host-") && cookie.contains("HttpOnly; SameSite=Lax; Secure"));
        let url = edit(start.header("Location").unwrap());
        let callback = self.curl(&url, &["-d", form, "-o", "page", "-w", "%{redirect_url}"]);
        let path = callback.strip_prefix("https://brine.invalid").unwrap();
        (cookie.split(';').next().unwrap().into(), path.into())
    }
}

fn now() -> u64 {
    Timestamp::now().0 / 1_000_000
}

#[test]
fn a_provider_s_token_signs_in_only_if_it_is_signed_current_and_for_this_master() {
    let fleet = Fleet::new();
    let Some(provider) = Provider::start(&fleet) else { return };
    let mut master = fleet.master("m1", provider.settings());
    reconfigure(
        &mut master,
        json!({"auth.oidc.groups_claim": "realm.roles", "auth.oidc.audiences": ["ci"]}),
    );
    let sign_in = |token: &str| outcome(&master, "oidc", "ignored", token);
    let bearer = |token: &str| {
        Api::of(&master).with_header("Authorization", &format!("Bearer {token}")).get("/v1/whoami")
    };
    let alice = json!(["alice@example.org", ["test.ping"]]);

    let token = provider.sign("RS256", json!({}));
    assert_eq!((sign_in(&token), bearer(&token).status), (alice.clone(), 200));
    let bob = json!({"email": "bob", "aud": ["other", "ci"], "realm": {"roles": ["ops"]}});
    let bob = provider.sign("PS256", bob);
    assert_eq!(sign_in(&bob), json!(["bob", ["pkg.*"]]));
    let session = super::login(&master, "oidc", "", &token).returned();
    assert!(session["expire"].as_f64().unwrap() <= (now() + 600) as f64, "{session}");

    let parts = |token: &str| Vec::from_iter(token.split('.').map(String::from));
    let (own, other) = (parts(&token), parts(&bob));
    let mut refused = vec![
        format!("{}.{}.{}", own[0], other[1], own[2]),
        // The header is {"alg":"none"}.
        format!("eyJhbGciOiJub25lIn0.{}.", own[1]),
        provider.sign("HS256", json!({})),
    ];
    let wrong_claims = [
        json!({"iss": "https://other.invalid"}),
        json!({"iss": null}),
        json!({"aud": "other"}),
        json!({"aud": null}),
        json!({"exp": now() - 1}),
        json!({"exp": null}),
        json!({"nbf": now() + 300}),
        json!({"email_verified": false}),
        json!({"email": null, "realm": {"roles": ["ops"]}}),
        json!({"events": {}}),
    ];
    refused.extend(wrong_claims.map(|claims| provider.sign("RS256", claims)));
    for (n, token) in refused.iter().enumerate() {
        assert_eq!((sign_in(token), bearer(token).status), (json!(401), 401), "{n}");
    }

    let old = provider.sign("RS256", json!({"jti": "unused"}));
    provider.curl(&format!("{}/rotate", provider.issuer), &["-d", ""]);
    let new = provider.sign("RS256", json!({}));
    wait_until("the new key to be accepted", || sign_in(&new) == alice);
    assert_eq!(sign_in(&old), 401);
    assert_eq!(Api::of(&master).get("/login/oidc").status, 404);

    reconfigure(&mut master, json!({"auth.oidc.ca_file": null}));
    assert_eq!(outcome(&master, "oidc", "", &new), 503);
}

#[test]
fn a_browser_begins_at_one_member_and_finishes_at_another() {
    let fleet = Fleet::new();
    let Some(provider) = Provider::start(&fleet) else { return };
    let mut masters = fleet.prepare_cluster::<2>(json!({
        "auth.oidc.client_secret": "client-secret",
        "auth.oidc.redirect_uri": "https://brine.invalid/login/oidc/callback",
    }));
    for master in &mut masters {
        master.configure(provider.settings());
        master.start();
    }
    brine_harness::wait_until_formed(&masters.each_ref());
    let [first, second] = masters.each_ref().map(Api::of);
    let authorize = |form: &str, edit: fn(&str) -> String| provider.authorize(&first, form, edit);
    let finish = |cookie: &str, path: &str| {
        second.with_header("Cookie", cookie).with_header("Sec-Fetch-Site", "cross-site").get(path)
    };
    let alice = "sub=alice@example.org";

    let (cookie, path) = authorize(alice, str::to_owned);
    let (other_cookie, _) = authorize(alice, str::to_owned);
    assert_eq!([finish("", &path).status, finish(&other_cookie, &path).status], [401, 401]);
    let page = finish(&cookie, &path).ok();
    let mut values = page.headers.iter().map(|(_, value)| value.split(';').next().unwrap());
    let session = values.find(|value| value.starts_with("session_id=")).unwrap();
    let who = first.with_header("Cookie", session).get("/v1/whoami").ok();
    assert!(who.body.contains("alice@example.org"), "{who:?}");
    assert_eq!(finish(&cookie, &path).status, 401);

    for (cookie, path) in [
        authorize(alice, |url| url.replace("nonce=", "nonce=other")),
        authorize("sub=no-rule@example.org", str::to_owned),
        authorize("action=deny", str::to_owned),
    ] {
        assert_eq!(finish(&cookie, &path).status, 401, "{path}");
    }
}
