//! A slapd of the test's own.

use std::fs;
use std::net::SocketAddr;
use std::process::{Command, Stdio};

use brine_harness::{Fleet, Outcome, Server, require};
use serde_json::{Value, json};

use super::{api_settings, outcome, reconfigure, write_certificates};

/// Where `tests/install-packages` unpacks it.
const SLAPD: &str = "/var/cache/brine-tests/slapd";

/// Starts a directory that has StartTLS. Also returns its address for LDAPS.
fn start_directory(fleet: &Fleet) -> (Server, SocketAddr) {
    write_certificates(fleet);
    fs::create_dir(fleet.dir().join("db")).unwrap();
    let dir = fleet.dir().display();
    let schemas = ["core", "cosine", "inetorgperson", "nis"]
        .map(|name| format!("include {SLAPD}/etc/ldap/schema/{name}.schema\n"));
    // With bind_anon_dn an empty password binds, as it does in Active Directory.
    let settings = format!(
        "{}modulepath {SLAPD}/usr/lib/ldap\nmoduleload back_mdb.so\nallow bind_anon_dn\n\
         TLSCertificateFile {dir}/server.pem\nTLSCertificateKeyFile {dir}/server.key\n\
         database mdb\nsuffix dc=example\ndirectory {dir}/db\n",
        schemas.concat()
    );
    let settings = fleet.write("slapd.conf", settings);
    let slapd = |tool: &[&str]| {
        let mut command = Command::new(format!("{SLAPD}/usr/sbin/slapd"));
        let libraries = format!("{SLAPD}/usr/lib/{}-linux-gnu", std::env::consts::ARCH);
        command.env("LD_LIBRARY_PATH", libraries).args(tool).arg("-f").arg(&settings);
        command
    };
    let entries = fleet.write("directory.ldif", include_str!("directory.ldif"));
    Outcome::of(slapd(&["-T", "add"]).arg("-l").arg(entries)).ok();
    let (plain, secure) = (fleet.free_address(), fleet.free_address());
    let mut server = slapd(&[]);
    server
        .args(["-d", "0", "-h", &format!("ldaps://{secure} ldap://{plain}")])
        .stdout(Stdio::null());
    (Server::start(server, plain), secure)
}

/// Puts `auth.ldap.` before each key.
fn prefixed(settings: Value) -> Value {
    let entries = settings.as_object().unwrap().iter();
    entries.map(|(key, value)| (format!("auth.ldap.{key}"), value.clone())).collect()
}

#[test]
fn users_bind_directly_or_after_a_search_and_get_the_directory_s_name_and_groups() {
    require!(fs::exists(SLAPD).unwrap(), "slapd, which tests/install-packages unpacks");
    let fleet = Fleet::new();
    let (directory, secure) = start_directory(&fleet);
    let rules = json!({
        "*": ["test.ping"], "ops%": ["pkg.*"], "web%": ["nginx.*"], "admins%": [".*"],
        "west, north%": ["disk.*"],
    });
    let mut master = fleet.prepare_master("m1", api_settings(&fleet, "ldap", rules));
    master.configure(prefixed(json!({
        "server": directory.address.ip(), "port": directory.address.port(), "basedn": "dc=example",
        "binddn": "uid={{ username }},ou=People,dc=example",
    })));
    master.start();
    let alice = |rule: &str| json!(["alice", [rule, "test.ping"]]);

    let search = json!({
        "binddn": "cn=search,dc=example", "bindpw": "search-secret", "filter": "uid={{username}}",
    });
    for settings in [json!({}), search] {
        reconfigure(&mut master, prefixed(settings));
        let sign_in = |user: &str, password: &str| outcome(&master, "ldap", user, password);
        assert_eq!(sign_in("alice", "secret"), alice("pkg.*"));
        assert_eq!(sign_in("ALICE", "secret"), alice("pkg.*"));
        assert_eq!(sign_in("O,Brien (*)", "secret"), json!(["o,brien (*)", ["test.ping"]]));
        assert_eq!([sign_in("alice", "wrong"), sign_in("alice", "")], [401, 401]);
        for user in
            ["alice ", " alice", "ａlice", "o,brien  (*)", "a*", "alice)(sn=Doe", "al\\69ce"]
        {
            assert_eq!(sign_in(user, "secret"), 401, "{user:?}");
        }
    }

    let (ca_file, unused) = (fleet.dir().join("ca.pem"), fleet.free_address());
    for (settings, expected) in [
        (json!({"filter": "(mail={{ username }}@example.org)"}), json!(["Alice", ["test.ping"]])),
        (json!({"filter": "(|(uid={{ username }})(sn=Doe))"}), json!(401)),
        (json!({"filter": "(uid={{ username }})", "bindpw": "wrong-secret"}), json!(503)),
        (json!({"binddn": null, "bindpw": null, "anonymous": true}), alice("pkg.*")),
        // Other ways to store groups.
        (json!({"groupclass": "groupOfNames", "accountattributename": "member"}), alice("nginx.*")),
        (json!({"activedirectory": true, "accountattributename": "uid"}), alice("nginx.*")),
        (
            json!({
                "activedirectory": false, "freeipa": true, "accountattributename": "member",
                "group_basedn": "ou=Groups,dc=example", "group_filter": "(cn=*)",
            }),
            alice("nginx.*"),
        ),
        (
            json!({
                "freeipa": false, "groupou": "People", "groupclass": "person",
                "accountattributename": "uid", "groupattribute": "seeAlso",
            }),
            alice("disk.*"),
        ),
        // Certificates, and a server that is down.
        (json!({"starttls": true}), json!(503)),
        (json!({"ca_file": ca_file}), alice("disk.*")),
        (
            json!({"starttls": false, "uri": format!("ldaps://{unused} ldaps://{secure}")}),
            alice("disk.*"),
        ),
        (json!({"ca_file": null}), json!(503)),
        (json!({"no_verify": true}), alice("disk.*")),
    ] {
        master.configure(prefixed(settings.clone()));
        master.restart();
        assert_eq!(outcome(&master, "ldap", "alice", "secret"), expected, "{settings}");
    }
    let log = fs::read_to_string(master.log_path()).unwrap();
    assert!(log.contains("cannot bind as auth.ldap.binddn") && !log.contains("-secret"));

    drop(directory);
    assert_eq!(outcome(&master, "ldap", "alice", "wrong"), 503);
}
