//! Remotes over SSH and HTTP, against real servers on loopback.

use std::fs;
use std::net::TcpStream;
use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use brine_tests::harness::{spawn_tied, wait_until};

use super::*;
use crate::ssh::{SECRET, Sshd, skip};

#[test]
fn an_ssh_remote_takes_a_locked_key_and_the_users_own_settings_and_checks_the_host() {
    let fleet = Fleet::new();
    let Some(sshd) = Sshd::start(&fleet) else { return };
    let repository = Repository::new(&fleet, "pillar");
    repository.commit(&edition(1));
    let remote = format!("main ssh://{}{}", sshd.address, repository.path().display());
    let mut master = fleet.prepare_master("m1", json!({}));
    for (known_hosts, passphrase, refusal) in [
        ("unknown", SECRET, Some("Host key verification failed")),
        ("known_hosts", "another", Some("Permission denied")),
        ("known_hosts", SECRET, None),
    ] {
        let options = json!([{"privkey": fleet.dir().join("locked")}, {"passphrase": passphrase}]);
        master.configure(from_git(json!([{&remote: options}])));
        master.set_env(
            "GIT_SSH_COMMAND",
            &format!("ssh -F /dev/null -o {}", sshd.known_hosts(known_hosts)),
        );
        master.restart();
        match refusal {
            Some(why) => drop(master.run(&["git_pillar.update"]).fails(1, why)),
            None => assert_eq!(master.answer(&["pillar.show_pillar"]), whole(1)),
        }
    }
}

#[test]
fn an_http_remote_takes_a_password_which_is_never_shown() {
    if Command::new("busybox").args(["httpd", "--help"]).output().is_err() {
        return skip("it needs busybox").unwrap_or_default();
    }
    let (fleet, password) = (Fleet::new(), "hunter2 $(x) \\n '\"");
    let (repository, address) = (Repository::new(&fleet, "pillar"), fleet.free_address());
    repository.commit(&edition(1));
    fs::create_dir(fleet.dir().join("cgi-bin")).unwrap();
    let backend = format!(
        "#!/bin/sh\nGIT_PROJECT_ROOT={} GIT_HTTP_EXPORT_ALL=1 exec git http-backend\n",
        fleet.dir().display()
    );
    fs::set_permissions(fleet.write("cgi-bin/git", backend), fs::Permissions::from_mode(0o755))
        .unwrap();
    let mut httpd = Command::new("busybox");
    httpd.args(["httpd", "-f", "-p", &address.to_string(), "-h"]).arg(fleet.dir());
    httpd.arg("-c").arg(
        fleet.write(
            "httpd.conf",
            format!("/:deploy:{}\n/:token:s3cret\n", password.replace(' ', "")),
        ),
    );
    let mut httpd = spawn_tied(httpd);
    wait_until("httpd to listen", || TcpStream::connect(address).is_ok());

    let with = |password: &str| {
        let options = json!([{"user": "deploy"}, {"password": password}, {"insecure_auth": true}]);
        from_git(json!([{format!("main http://{address}/cgi-bin/git/pillar"): options}]))
    };
    let mut master = fleet.prepare_master("m1", with(&password.replace(' ', "")));
    master.set_env("no_proxy", "*");
    master.start();
    assert_eq!(master.answer(&["pillar.show_pillar"]), whole(1));
    repository.commit(&edition(2));
    master.configure(with("hunter3"));
    master.restart();
    master.run(&["git_pillar.update"]).fails(1, "Authentication failed");
    assert_eq!(master.answer(&["pillar.show_pillar"]), whole(1));

    master.configure(from_main(&format!("http://token:s3cret@{address}/cgi-bin/git/pillar")));
    master.restart();
    let web = minion(&fleet, &master);
    assert_eq!(web.answer(&["pillar.items"]), whole(2));
    httpd.kill().and_then(|()| httpd.wait()).unwrap();
    let failed = master.run(&["git_pillar.update"]).fails(1, "cannot update http://127.");
    let (status, revision) =
        (master.answer(&["git_pillar.status"]), web.answer(&["pillar.revision"]));
    let shown = format!("{failed:?} {status} {revision} {} {:?}", master.log(), master.events("*"));
    assert!(!shown.contains("s3cret") && !shown.contains("hunter"), "{shown}");
}
