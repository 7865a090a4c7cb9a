//! Signing in with each source of `external_auth`, against its real server or library.

mod htpasswd;
mod ldap;
mod oidc;
mod pam;

use std::process::Command;

use brine_harness::{Answer, Api, Fleet, Master, Outcome};
use serde_json::{Value, json};

/// The settings of an API whose only source is `eauth`, with these rules.
fn api_settings(fleet: &Fleet, eauth: &str, rules: Value) -> Value {
    let mut settings = Api::settings(fleet, json!({}));
    settings["external_auth"] = json!({eauth: rules});
    settings
}

fn login(master: &Master, eauth: &str, user: &str, password: &str) -> Answer {
    Api::of(master).post("/login", &json!({"username": user, "password": password, "eauth": eauth}))
}

/// The name and the sorted rules that a sign-in gives, or its status.
fn outcome(master: &Master, eauth: &str, user: &str, password: &str) -> Value {
    let answer = login(master, eauth, user, password);
    if answer.status != 200 {
        return json!(answer.status);
    }
    let mut session = answer.returned();
    session["perms"].as_array_mut().unwrap().sort_by_key(Value::to_string);
    json!([session["user"], session["perms"]])
}

#[track_caller]
fn reconfigure(master: &mut Master, settings: Value) {
    master.configure(settings);
    assert!(master.reload().contains("reloaded"));
}

/// Writes `ca.pem`, and `server.pem` and `server.key` for the fleet's address.
fn write_certificates(fleet: &Fleet) {
    let request = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2";
    let server = format!(
        "-subj /CN=server -keyout server.key -out server.pem -CA ca.pem -CAkey ca.key \
         -addext basicConstraints=CA:FALSE -addext subjectAltName=IP:{}",
        fleet.free_address().ip()
    );
    for arguments in ["-subj /CN=ca -keyout ca.key -out ca.pem", &server] {
        let mut openssl = Command::new("openssl");
        openssl.args(request.split(' ')).args(arguments.split(' ')).current_dir(fleet.dir());
        Outcome::of(&mut openssl).ok();
    }
}

#[test]
fn settings_that_would_admit_the_wrong_people_stop_the_start() {
    let fleet = Fleet::new();
    let source = |name: &str, mut settings: Value| {
        settings["external_auth"] = json!({name: {"alice": ["test.ping"]}});
        settings
    };
    let ldap = |key: &str, value: Value| {
        let mut settings = json!({"auth.ldap.binddn": "uid={{ username }},dc=example"});
        settings[format!("auth.ldap.{key}")] = value;
        source("ldap", settings)
    };
    let search = json!({"auth.ldap.anonymous": true, "auth.ldap.filter": "(uid=alice)"});
    let clear_text = json!({
        "auth.ldap.binddn": "uid={{ username }}", "auth.ldap.tls": true,
        "auth.ldap.uri": "ldap://127.0.0.1",
    });
    for (settings, error) in [
        (source("sharedsecret", json!({})), "sharedsecret"),
        (source("file", json!({})), "^filetype: it must be htpasswd"),
        (json!({"external_auth": {"pam": {"^service": "sshd"}}}), "see the settings auth.pam.*"),
        (ldap("binddn", json!("uid=alice,dc=example")), "binddn: it must either contain"),
        (ldap("binddn", json!("uid={{ username | lower }}")), "the only template syntax"),
        (ldap("auth_by_group_membership_only", json!(true)), "always checks the password"),
        (source("ldap", search), "filter: it must compare an attribute"),
        (source("ldap", clear_text), "must start with ldaps://"),
        (source("oidc", json!({"auth.oidc.issuer": "http://id.invalid"})), "a URL with https"),
        (source("oidc", json!({"auth.oidc.issuer": "https://id.invalid"})), "client_id: it must"),
    ] {
        let master = fleet.prepare_master("m1", settings);
        let checked = master.client("brine-master", &["--check-config"]);
        assert!(checked.code != 0 && checked.stderr.contains(error), "{error}: {checked:?}");
    }
}
