//! Remotes over SSH, HTTP and HTTPS, against real servers on loopback.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use brine_harness::{Outcome, Relay, Server, require, wait_until};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use super::faults::files;
use super::refs::use_git;
use super::*;
use crate::ssh::{SECRET, Sshd};

const HAPROXY: &str = "/usr/sbin/haproxy";

/// Serves the fleet's repositories under `/cgi-bin/git/`, to the accounts in `users`.
fn serve_http(fleet: &Fleet, users: &str) -> Option<Server> {
    require!(Command::new("busybox").args(["httpd", "--help"]).output().is_ok(), "busybox");
    fs::create_dir(fleet.dir().join("cgi-bin")).unwrap();
    let backend = format!(
        "#!/bin/sh\nGIT_PROJECT_ROOT={} GIT_HTTP_EXPORT_ALL=1 exec git http-backend\n",
        fleet.dir().display()
    );
    fs::set_permissions(fleet.write("cgi-bin/git", backend), fs::Permissions::from_mode(0o755))
        .unwrap();
    let (mut httpd, address) = (Command::new("busybox"), fleet.free_address());
    httpd.args(["httpd", "-f", "-p", &address.to_string(), "-h"]).arg(fleet.dir());
    httpd.arg("-c").arg(fleet.write("httpd.conf", users));
    Some(Server::start(httpd, address))
}

/// A TLS proxy for an HTTP server, with a certificate from a new CA in `ca.crt`. It redirects
/// `/plain/PATH` to `/PATH` on the HTTP server.
fn serve_https(fleet: &Fleet, http: &Server) -> Option<Server> {
    require!(fs::exists(HAPROXY).unwrap(), "HAProxy");
    require!(Command::new("openssl").arg("version").output().is_ok(), "openssl");
    let address = fleet.free_address();
    let certify = |name: &str, more: &str| {
        let arguments = format!(
            "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN={name} \
                 -out {name}.crt -keyout {name}.crt.key {more}"
        );
        let mut openssl = Command::new("openssl");
        Outcome::of(openssl.current_dir(fleet.dir()).args(arguments.split_whitespace())).ok();
    };
    certify("ca", "");
    let signed = "-CA ca.crt -CAkey ca.crt.key -addext basicConstraints=CA:FALSE";
    certify("git", &format!("{signed} -addext subjectAltName=IP:{}", address.ip()));
    let config = format!(
        "global\n  maxconn 100\n\
             listen git\n  bind {address} ssl crt git.crt alpn http/1.1\n  mode http\n  \
             timeout connect 1m\n  timeout client 1m\n  timeout server 1m\n  server http {0}\n  \
             http-request redirect location http://{0}%[url,regsub(^/plain,)] if {{ path_beg /plain }}\n",
        http.address
    );
    let mut haproxy = Command::new(HAPROXY);
    haproxy.args(["-db", "-q", "-f"]).arg(fleet.write("haproxy.cfg", config));
    haproxy.current_dir(fleet.dir());
    Some(Server::start(haproxy, address))
}

#[test]
fn an_ssh_remote_supports_an_encrypted_key_and_user_settings_and_checks_the_host() {
    let fleet = Fleet::new();
    let Some(sshd) = Sshd::start(&fleet) else { return };
    let repository = Repository::new(&fleet, "pillar");
    repository.commit(&pillar_files(1));
    let remote = format!("main ssh://{}{}", sshd.address, repository.path().display());
    let mut master = fleet.prepare_master("m1", json!({}));
    // OpenSSH before 8.4 does not know this variable.
    let older = "env -u SSH_ASKPASS_REQUIRE ssh";
    for (ssh, known_hosts, passphrase, refusal) in [
        ("ssh", "unknown", SECRET, Some("Host key verification failed")),
        ("ssh", "known_hosts", "another", Some("Permission denied")),
        (older, "known_hosts", SECRET, None),
        ("ssh", "known_hosts", SECRET, None),
    ] {
        let options = json!([{"privkey": fleet.dir().join("locked")}, {"passphrase": passphrase}]);
        master.configure(from_git(json!([{&remote: options}])));
        master.set_env(
            "GIT_SSH_COMMAND",
            &format!("{ssh} -F /dev/null -o {}", sshd.known_hosts(known_hosts)),
        );
        master.restart();
        match refusal {
            Some(why) => drop(master.run(&["git_pillar.update"]).fails(1, why)),
            None => {
                master.answer(&["git_pillar.update"]);
                assert_eq!(master.answer(&["pillar.show_pillar"]), expected_pillar(1));
            }
        }
    }
}

#[test]
fn an_http_remote_takes_a_password_which_is_never_shown() {
    let (fleet, password) = (Fleet::new(), "hunter2 $(x) \\n '\"");
    let users = format!("/:deploy:{}\n/:token:s3cret\n/:s3cret:\n", password.replace(' ', ""));
    let Some(httpd) = serve_http(&fleet, &users) else { return };
    let (repository, address) = (Repository::new(&fleet, "pillar"), httpd.address);
    repository.commit(&pillar_files(1));

    let with = |password: &str| {
        let options = json!([{"user": "deploy"}, {"password": password}, {"insecure_auth": true}]);
        from_git(json!([{format!("main http://{address}/cgi-bin/git/pillar"): options}]))
    };
    let mut master = fleet.prepare_master("m1", with(&password.replace(' ', "")));
    master.set_env("no_proxy", "*");
    let words = fleet.dir().join("words");
    use_git(&mut master, &format!(r#"echo "$@" >> {words:?}; PATH=${{PATH#*:}}; exec git "$@""#));
    master.start();
    assert_eq!(master.answer(&["pillar.show_pillar"]), expected_pillar(1));
    repository.commit(&pillar_files(2));
    master.configure(with("hunter3"));
    master.restart();
    master.run(&["git_pillar.update"]).fails(1, "Authentication failed");
    assert_eq!(master.answer(&["pillar.show_pillar"]), expected_pillar(1));

    // A user alone is a token, or has its password in a credential helper.
    let helper = r#"!f() { grep -qx username=token && echo password=s3cret; }; f"#;
    let config = fleet.write("gitconfig", format!("[credential]\nhelper = \"{helper}\"\n"));
    master.set_env("GIT_CONFIG_GLOBAL", config.to_str().unwrap());
    for user in ["s3cret", "token"] {
        master.configure(from_main(&format!("http://{user}@{address}/cgi-bin/git/pillar")));
        master.restart();
        master.answer(&["git_pillar.update"]);
        assert_eq!(master.answer(&["pillar.show_pillar"]), expected_pillar(2));
    }

    master.configure(from_main(&format!("http://token:s3cret@{address}/cgi-bin/git/pillar")));
    master.restart();
    let web = minion(&fleet, &master);
    assert_eq!(web.answer(&["pillar.items"]), expected_pillar(2));
    drop(httpd);
    let failed = master.run(&["git_pillar.update"]).fails(1, "cannot update http://127.");
    let (status, revision) =
        (master.answer(&["git_pillar.status"]), web.answer(&["pillar.revision"]));
    let shown = format!("{failed:?} {status} {revision} {} {:?}", master.log(), master.events("*"));
    let shown = shown + &fs::read_to_string(words).unwrap();
    assert!(!shown.contains("s3cret") && !shown.contains("hunter"), "{shown}");
}

#[test]
fn an_https_remote_needs_a_certificate_that_is_trusted_unless_ssl_verify_is_false() {
    let fleet = Fleet::new();
    let Some(http) = serve_http(&fleet, "/:deploy:hunter2\n") else { return };
    let Some(https) = serve_https(&fleet, &http) else { return };
    let repository = Repository::new(&fleet, "pillar");
    repository.commit(&pillar_files(1));
    let with = |ssl_verify: bool| {
        let options =
            json!([{"user": "deploy"}, {"password": "hunter2"}, {"ssl_verify": ssl_verify}]);
        from_git(json!([{format!("main https://{}/cgi-bin/git/pillar", https.address): options}]))
    };
    let mut master = fleet.prepare_master("m1", with(true));
    master.set_env("no_proxy", "*");
    master.start();
    master.run(&["git_pillar.update"]).fails(1, "certificate");
    assert_no_pillar(&minion(&fleet, &master), "there is no good commit");

    master.configure(with(false));
    master.restart();
    assert_eq!(master.answer(&["pillar.show_pillar"]), expected_pillar(1));

    repository.commit(&pillar_files(2));
    master.configure(with(true));
    master.restart();
    master.run(&["git_pillar.update"]).fails(1, "certificate");
    assert_eq!(master.answer(&["pillar.show_pillar"]), expected_pillar(1));
    master.set_env("GIT_SSL_CAINFO", fleet.dir().join("ca.crt").to_str().unwrap());
    master.restart();
    master.answer(&["git_pillar.update"]);
    assert_eq!(master.answer(&["pillar.show_pillar"]), expected_pillar(2));
}

#[test]
fn no_redirect_from_https_to_http_is_followed() {
    let fleet = Fleet::new();
    let Some(http) = serve_http(&fleet, "") else { return };
    let Some(https) = serve_https(&fleet, &http) else { return };
    Repository::new(&fleet, "pillar").commit(&pillar_files(1));
    let url = format!("https://{}/plain/cgi-bin/git/pillar", https.address);
    let mut master = fleet.prepare_master("m1", from_main(&url));
    master.set_env("no_proxy", "*");
    master.set_env("GIT_SSL_CAINFO", fleet.dir().join("ca.crt").to_str().unwrap());
    master.start();
    master.run(&["git_pillar.update"]).fails(1, "Protocol");
}

#[test]
fn the_next_update_succeeds_after_the_master_and_git_are_killed_in_the_middle_of_a_pack() {
    let fleet = Fleet::new();
    let Some(http) = serve_http(&fleet, "") else { return };
    let relay = Relay::new(fleet.free_address(), http.address);
    let repository = Repository::new(&fleet, "pillar");
    let url = format!("http://{}/cgi-bin/git/pillar", relay.address());
    let mut master = fleet.prepare_master("m1", from_main(&url));
    master.set_env("no_proxy", "*");
    let has_half_a_pack = |master: &Master| {
        files(master).iter().any(|path| path.to_string_lossy().contains("/tmp_pack_"))
    };
    // Interrupt the very first fetch, and then a fetch into a mirror that is being served.
    for number in [1, 2] {
        let noise =
            ("noise", std::iter::repeat_with(fastrand::alphanumeric).take(1 << 20).collect());
        repository.commit(&[&pillar_files(number)[..], &[noise]].concat());
        relay.hold_down_after(400_000);
        master.restart();
        wait_until("git to have a part of the pack", || has_half_a_pack(&master));
        if number > 1 {
            assert_eq!(master.answer(&["pillar.show_pillar"]), expected_pillar(number - 1));
        }
        kill_with_descendants(&mut master);
        relay.cut();
        relay.heal();
        assert!(has_half_a_pack(&master));

        master.start();
        master.answer(&["git_pillar.update"]);
        assert_eq!(master.answer(&["pillar.show_pillar"]), expected_pillar(number));
        assert!(!has_half_a_pack(&master));
    }
}

/// Stops all the processes before killing any, so that none can clean up when it sees another exit.
fn kill_with_descendants(master: &mut Master) {
    let (mut all, mut next) = (vec![Pid::from_raw(master.pid() as i32)], 0);
    while let Some(&parent) = all.get(next) {
        let _ = kill(parent, Signal::SIGSTOP);
        let parentage = format!("\nPPid:\t{parent}\n");
        for entry in fs::read_dir("/proc").unwrap().flatten() {
            let status = fs::read_to_string(entry.path().join("status")).unwrap_or_default();
            let pid = entry.file_name().to_string_lossy().parse().map(Pid::from_raw);
            all.extend(pid.ok().filter(|_| status.contains(&parentage)));
        }
        next += 1;
    }
    assert!(all.len() > 2, "git is not at work");
    all.iter().rev().for_each(|&pid| _ = kill(pid, Signal::SIGKILL));
    master.kill();
}
