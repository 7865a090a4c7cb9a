//! `ppa`, with a server on loopback in place of Launchpad.

use std::process::Stdio;

use brine_harness::{Sandbox, spawn_tied, wait_until};
use serde_json::json;

use super::{change, with_repository};

/// Publishes the repository as a PPA, and sends apt's and curl's requests to the test's server.
const SET_UP: &str = r#"cd /tmp
    hosts='api.launchpad.net ppa.launchpadcontent.net'
    echo 127.0.0.1 $hosts >> /etc/hosts
    openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test -keyout tls.key \
        -out tls.crt -addext "subjectAltName=DNS:${hosts% *},DNS:${hosts#* }"
    cp tls.crt /etc/ssl/certs/ca-certificates.crt
    echo 'Acquire::https::Proxy "http://127.0.0.1:8000";' > /etc/apt/apt.conf.d/proxy
    printf '#!/bin/sh\nexec /usr/bin/curl "$@" --noproxy "" --proxy 127.0.0.1:8000\n' > /usr/local/bin/curl
    chmod +x /usr/local/bin/curl
    list=main/binary-$(dpkg --print-architecture)/Packages
    mkdir -p web/team/tools/ubuntu/dists/noble/${list%/*}
    cp repo/*.deb web/team/tools/ubuntu
    cd web/team/tools/ubuntu/dists/noble
    sed 's,: \./,: ,' /tmp/repo/Packages > $list
    printf 'Date: %s\nSHA256:\n %s %s %s\n' "$(date -Ru)" $(sha256sum < $list | cut -c -64) \
        $(stat -c %s $list) $list | gpg --homedir /tmp/gpg --batch --clearsign > InRelease"#;

#[test]
fn a_ppa_is_added_with_its_key_and_removed() {
    let Some(host) = with_repository(Sandbox::new()) else { return };
    host.sh(SET_UP);
    let mut server = host.command("python3");
    server.args(["-c", include_str!("launchpad.py")]).stderr(Stdio::null());
    let mut server = spawn_tied(server);
    wait_until("the server", || host.path("/tmp/listening").exists());

    let state = "pkgrepo.managed ppa: team/tools, keyserver: 'hkp://127.0.0.1:1', keyid: DEADBEEF";
    host.sh("rm /etc/os-release; echo ID=debian > /etc/os-release");
    host.assert_all_fail(&[(state, "`dist` must name a release")]);
    host.sh("echo UBUNTU_CODENAME=noble >> /etc/os-release");
    host.assert_all_fail(&[
        ("pkgrepo.managed ppa: team/unknown", "Launchpad has no key"),
        ("pkgrepo.managed ppa: 'team/../x'", "OWNER/ARCHIVE"),
        ("pkgrepo.managed ppa: team/tools, ppa_auth: 'a:b'", "needs its `keyid`"),
    ]);
    let (list, keyring) = (
        "/etc/apt/sources.list.d/team-ubuntu-tools-noble.list",
        "/etc/apt/keyrings/team-ubuntu-tools.gpg",
    );
    let added = json!({"repo": "ppa:team/tools", "key": keyring});
    host.assert_converges(state, added, &format!("grep signed-by={keyring} {list}"));
    host.assert_unchanged("pkgrepo.managed name: 'ppa:team/tools'");
    host.assert_converges(
        &format!("{state}, signedby: /etc/apt/keyrings/other.gpg"),
        json!({"key": "/etc/apt/keyrings/other.gpg"}),
        &format!(
            "grep signed-by=/etc/apt/keyrings/other.gpg {list} && [ $(grep -c deb {list}) = 1 ]"
        ),
    );
    host.apply(&format!("{state}, signedby: {keyring}"), false);
    host.sh("rm /etc/apt/keyrings/other.gpg");
    assert_eq!(
        host.apply("pkg.installed name: alpha", false)["changes"],
        change("alpha", "", "1.5")
    );
    let (absent, removed) = ("pkgrepo.absent ppa: team/tools", json!({"repo": "ppa:team/tools"}));
    for key in ["keyid_ppa: true".into(), format!("keyid: '{}'", host.sh("cat /tmp/keyid"))] {
        host.apply(state, false);
        let proof = format!("[ ! -e {list} ]; [ ! -e {keyring} ]");
        host.assert_converges(&format!("{absent}, {key}"), removed.clone(), &proof);
    }

    // As older versions of add-apt-repository wrote it.
    let line = "http://ppa.launchpad.net/team/tools/ubuntu noble main";
    host.write(list, &format!("deb {line}\n# deb-src {line}\n"));
    host.assert_unchanged(state);
    host.assert_converges(absent, removed, &format!("[ ! -e {list} ]"));

    host.write("/tmp/shared.gpg", "other keys\n");
    host.write(list, &format!("deb [signed-by=/tmp/shared.gpg] {line}\n"));
    host.apply(&format!("{state}, disabled: true"), false);
    host.sh(&format!("grep '^# deb' {list} && grep -x 'other keys' /tmp/shared.gpg"));
    drop(host);
    server.wait().unwrap();
}
