//! The `builtin` sources, with a master and a minion in a sandbox.

use std::path::Path;

use brine_harness::{Outcome, Sandbox, require, wait_until};
use serde_json::{Value, json};

/// `deb NAME VERSION ARCH` builds a package, whose installation waits while `/tmp/hold` exists.
const DEB: &str = r#"cd /tmp
deb() {
    mkdir -p build/DEBIAN
    printf 'Package: %s\nVersion: %s\nArchitecture: %s\nMulti-Arch: same\nMaintainer: Test\nDescription: Test\nSource: origin\n' \
        "$1" "$2" "$3" > build/DEBIAN/control
    printf '#!/bin/sh\nwhile [ -e /tmp/hold ]; do touch /tmp/begun; sleep 0.1; done\n' > build/DEBIAN/postinst
    printf '#!/bin/sh\n' > build/DEBIAN/postrm
    chmod 755 build/DEBIAN build/DEBIAN/post*
    dpkg-deb -Znone --build build "$1-$2-$3.deb"
}
"#;

/// `package NAME VERSION ARCH [TAG [SECTION]]` builds a package.
const RPM: &str = r#"cd /tmp
package() {
    printf 'Name: %s\nVersion: %s\nRelease: 1\nSummary: Test\nLicense: MIT\n%b\n%%description\nTest\n%%files\n%b\n' \
        "$1" "$2" "${4:-}" "${5:-}" > it.spec
    rpmbuild --quiet -bb --target "$3" -D '_rpmdir /tmp' -D '_topdir /tmp/build' \
        -D '_rpmfilename %%{NAME}-%%{VERSION}.%%{ARCH}.rpm' it.spec
}
"#;

struct Host(Sandbox);

impl Host {
    fn start(sandbox: Sandbox, sources: Value) -> Self {
        let master = json!({"root_dir": "/tmp/m", "interface": "127.0.0.1", "auto_accept": true});
        let minion = json!({
            "root_dir": "/tmp/w", "id": "web1", "master": "127.0.0.1", "resource_sources": sources,
        });
        let host = Self(sandbox);
        for (role, settings) in [("master", master), ("minion", minion)] {
            host.0.write(&format!("/tmp/etc/{role}"), &settings.to_string());
            let programs = Sandbox::PROGRAMS;
            host.0
                .sh(&format!("setsid {programs}/brine-{role} -c /tmp/etc >/tmp/{role}.log 2>&1 &"));
            let ready = if role == "master" { "resource.status" } else { "manage.up" };
            wait_until(role, || {
                let outcome = host.run(&[ready]);
                outcome.code == 0 && (role == "master" || outcome.stdout.contains("web1"))
            });
        }
        host
    }

    fn run(&self, arguments: &[&str]) -> Outcome {
        let mut command = self.0.command(&format!("{}/brine-run", Sandbox::PROGRAMS));
        Outcome::of(command.args(["-c", "/tmp/etc", "--out=json"]).args(arguments))
    }

    fn refresh(&self, rtype: &str) -> Outcome {
        self.run(&["resource.refresh", "minion=web1", &format!("type={rtype}")])
    }

    fn grains(&self, rtype: &str, id: &str) -> Value {
        let mut grains = self.run(&["resource.show_grains", rtype, &format!("web1/{id}")]).json();
        grains.as_object_mut().map(|it| it.remove("resource_id"));
        grains
    }

    fn count(&self, rtype: &str) -> Value {
        self.run(&["resource.count"]).ok().json()[rtype].take()
    }

    fn wait_for_version(&self, id: &str, version: Value) {
        wait_until(&format!("{id} at {version}"), || {
            self.grains("package", id)["version"] == version
        });
    }

    /// How many inventories of the type have been registered.
    fn registrations(&self, rtype: &str) -> usize {
        let tag = format!("brine/resource/web1/{rtype}/registered");
        let events = self.run(&["state.event", &tag, "since=0", "follow=False"]).ok().stdout;
        events.matches(&format!("{tag}\t")).count()
    }

    /// Runs a package manager until a package's script has begun, and checks that nothing is read.
    fn assert_transaction_is_awaited(&self, command: &str) {
        let before = self.registrations("package");
        self.0.sh(&format!("cd /tmp; touch hold; setsid {command} >/tmp/install.log 2>&1 &"));
        wait_until("the package's script", || self.0.path("/tmp/begun").exists());
        self.refresh("package").fails(1, "builtin packages: a package manager is running");
        assert_eq!(self.registrations("package"), before);
        self.0.sh("rm /tmp/hold");
    }
}

#[test]
fn dpkg_packages_and_users_follow_the_host_without_a_refresh() {
    let Some(sandbox) = Sandbox::new() else { return };
    sandbox.sh(&format!(
        "{DEB} dpkg --add-architecture s390x; dpkg --add-architecture riscv64
        deb alpha 1.10 s390x; deb alpha 1.10 riscv64; deb beta 1 s390x; deb beta 1:2-1 s390x
        deb gamma 1 s390x"
    ));
    let sources = json!({
        "package": {"builtin": "packages"}, "user": {"builtin": "users"},
        "service": {"builtin": "services"},
    });
    let host = Host::start(sandbox, sources);
    let installed = host.0.sh("dpkg-query -W -f '${db:Status-Status}\n' | grep -cx installed");
    let installed: u64 = installed.parse().unwrap();
    wait_until("the packages", || host.count("package") == installed);

    host.0.sh("cd /tmp; dpkg -i alpha-*.deb beta-1-s390x.deb");
    host.wait_for_version("alpha:riscv64", json!("1.10"));
    assert_eq!(
        host.grains("package", "alpha:s390x"),
        json!({
            "name": "alpha", "version": "1.10", "arch": "s390x", "source": "origin",
            "status": "installed",
        })
    );
    host.assert_transaction_is_awaited("dpkg -i beta-1:2-1-s390x.deb gamma-1-s390x.deb");
    host.wait_for_version("beta:s390x", json!("1:2-1"));
    assert_eq!(host.count("package"), installed + 4);
    for (version, expected) in [("1.9", ""), ("1.11", "web1 web1")] {
        let query = format!(
            "SELECT m.id FROM package p JOIN minion m ON m.id = p.minion \
             WHERE p.name = 'alpha' AND p.version < '{version}' COLLATE deb AND m.kernel = 'Linux'"
        );
        let rows = host.run(&["resource.query", &query]).ok().stdout;
        assert_eq!(Vec::from_iter(rows.matches("web1")).join(" "), expected, "{rows}");
    }
    // Its `postrm` keeps it in the database.
    host.0.sh("dpkg --remove gamma:s390x");
    host.wait_for_version("gamma:s390x", Value::Null);

    host.0.sh(": > /var/lib/dpkg/status");
    host.refresh("package").fails(1, "lists no package");
    assert_eq!(host.count("package"), installed + 3);
    host.refresh("service").fails(1, "builtin services: this host was not booted with systemd");

    host.0.sh("groupadd -g 4000 ops; useradd -u 4001 -U -G ops -c 'Ann Lee,12' -s /bin/sh ann
        sed -i 's/^ann:x:/ann:$6$salt$hash:/' /etc/passwd; echo +:::::: >> /etc/passwd");
    let ann = json!({
        "name": "ann", "uid": 4001, "gid": 4001, "group": "ann", "groups": ["ann", "ops"],
        "fullname": "Ann Lee", "home": "/home/ann", "shell": "/bin/sh",
    });
    wait_until("the user", || host.grains("user", "ann") == ann);
    host.refresh("user").ok();
    assert_eq!(host.grains("user", "ann"), ann);
    host.0.sh("gpasswd --delete ann ops");
    wait_until("the group", || host.grains("user", "ann")["groups"] == json!(["ann"]));
}

#[test]
fn rpm_packages_appear_in_each_version_and_architecture() {
    require!(Path::new("/usr/bin/rpmbuild").exists(), "rpmbuild");
    let Some(sandbox) = Sandbox::new() else { return };
    let install = "rpm --force-debian --ignorearch";
    sandbox.sh(&format!(
        r#"{RPM} rm -rf /etc/debian_version /var/lib/rpm; mkdir -p /etc/rpm
        echo '%_dbpath /var/lib/rpm' > /etc/rpm/macros
        package lib 1 i686; package lib 1 x86_64; package open-ssl 1.10 noarch 'Epoch: 2'
        package open-ssl 3 noarch 'Epoch: 2' \
            '%post -p <lua>\nio.open("/tmp/begun", "w")\nwhile io.open("/tmp/hold") do posix.sleep(1) end'
        for n in 1 2; do package kernel $n noarch 'Provides: installonlypkg(kernel)'; done
        {install} -i lib-*.rpm open-ssl-1.10.noarch.rpm kernel-1.noarch.rpm"#
    ));
    let host = Host::start(sandbox, json!({"package": {"builtin": "packages"}}));
    wait_until("the packages", || host.count("package") == 4);
    assert_eq!(
        host.grains("package", "open-ssl.noarch"),
        json!({
            "name": "open-ssl", "version": "2:1.10-1", "arch": "noarch", "source": "open-ssl",
            "status": "installed",
        })
    );
    for id in ["lib.i686", "lib.x86_64", "kernel-1-1.noarch"] {
        assert_eq!(host.grains("package", id)["version"], "1-1", "{id}");
    }
    host.0.sh(&format!("{install} -i /tmp/kernel-2.noarch.rpm"));
    host.wait_for_version("kernel-2-1.noarch", json!("2-1"));
    host.assert_transaction_is_awaited(&format!("{install} -U open-ssl-3.noarch.rpm"));
    host.wait_for_version("open-ssl.noarch", json!("2:3-1"));
    assert_eq!(host.count("package"), 5);

    host.0.sh("yes | head -c 8192 | dd of=/var/lib/rpm/rpmdb.sqlite conv=notrunc");
    host.refresh("package").fails(1, "builtin packages: ");
    assert_eq!(host.count("package"), 5);
}

#[test]
fn services_and_ports_are_listed_and_a_restart_changes_neither() {
    let Some(sandbox) = Sandbox::booted() else { return };
    sandbox.write(
        "/tmp/listen.py",
        "import signal, socket as s
held = []
for family, address in (s.AF_INET, '127.0.0.1'), (s.AF_INET6, '::1'):
    for kind in s.SOCK_STREAM, s.SOCK_STREAM, s.SOCK_DGRAM:
        held.append(s.socket(family, kind))
        held[-1].setsockopt(s.SOL_SOCKET, s.SO_REUSEPORT, 1)
        held[-1].bind((address, 8053))
        if kind == s.SOCK_STREAM:
            held[-1].listen()
held.append(s.socket(type=s.SOCK_DGRAM))
held[-1].connect(('127.0.0.1', 8053))
open('/tmp/listening', 'w')
signal.pause()",
    );
    for (name, command) in [
        ("app", "/usr/bin/python3 /tmp/listen.py"),
        ("idle", "/bin/true"),
        ("broken", "/bin/false"),
        ("worker@", "/bin/sleep infinity"),
    ] {
        let alias = if name == "app" { "Alias=other.service" } else { "" };
        let unit =
            format!("[Service]\nExecStart={command}\n[Install]\nWantedBy=basic.target\n{alias}");
        sandbox.write(&format!("/etc/systemd/system/{name}.service"), &unit);
    }
    sandbox.sh("systemctl enable --now app worker@1; systemctl start broken worker@2
        until systemctl is-failed broken && [ -e /tmp/listening ]; do sleep 0.1; done");
    let sources = json!({"service": {"builtin": "services"}, "port": {"builtin": "ports"}});
    let host = Host::start(sandbox, sources);
    host.run(&["resource.refresh", "minion=web1"]).ok();

    for (name, state, sub_state, file_state) in [
        ("app", "active", "running", "enabled"),
        ("idle", "inactive", "dead", "disabled"),
        ("broken", "failed", "failed", "disabled"),
        ("worker@1", "active", "running", "enabled"),
        ("worker@2", "active", "running", "disabled"),
    ] {
        let expected = json!({
            "name": name, "state": state, "sub_state": sub_state,
            "enabled": file_state == "enabled", "unit_file_state": file_state,
        });
        assert_eq!(host.grains("service", name), expected);
    }
    assert_eq!(
        ["other", "worker@"].map(|it| host.grains("service", it)),
        [Value::Null, Value::Null]
    );
    for protocol in ["tcp", "udp"] {
        for (family, address, id) in [("ipv4", "127.0.0.1", "127.0.0.1"), ("ipv6", "::1", "[::1]")]
        {
            let expected = json!({
                "protocol": protocol, "family": family, "address": address, "port": 8053,
                "process": "python3", "user": "root",
            });
            assert_eq!(host.grains("port", &format!("{protocol}/{id}:8053")), expected);
        }
    }
    let listening = host.0.sh("ss -Hlntu | awk '{ print $1, $5 }' | sort -u | wc -l");
    assert_eq!(host.count("port").to_string(), listening);

    let before = ["service", "port"].map(|it| host.registrations(it));
    host.0.sh("rm /tmp/listening; systemctl restart app; systemd-run sleep infinity
        until [ -e /tmp/listening ]; do sleep 0.1; done");
    host.run(&["resource.refresh", "minion=web1"]).ok();
    assert_eq!(["service", "port"].map(|it| host.registrations(it)), before);
    host.0.sh("systemctl stop app");
    host.run(&["resource.refresh", "minion=web1"]).ok();
    assert_eq!(host.grains("service", "app")["state"], "inactive");
    assert_eq!(host.grains("port", "tcp/127.0.0.1:8053"), Value::Null);
    assert_eq!(["service", "port"].map(|it| host.registrations(it)), before.map(|it| it + 1));
}
