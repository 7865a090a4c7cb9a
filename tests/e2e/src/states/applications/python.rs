//! The `pip` and `virtualenv` states, with wheels that the tests build.

use serde_json::json;

use super::{Host, with_server};

/// Writes a wheel to /tmp/wheels for each `NAME-VERSION`.
const BUILD: &str = r#"
import os, sys, zipfile
os.makedirs("/tmp/wheels", exist_ok=True)
for package in sys.argv[1:]:
    name, version = package.split("-")
    files = {
        f"{name}.py": f"print('{version}')",
        f"{package}.dist-info/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n",
        f"{package}.dist-info/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
    }
    record = f"{package}.dist-info/RECORD"
    files[record] = "".join(f"{path},,\n" for path in [*files, record])
    with zipfile.ZipFile(f"/tmp/wheels/{package}-py3-none-any.whl", "w") as wheel:
        for path, text in files.items():
            wheel.writestr(path, text)
"#;

fn with_wheels() -> Option<Host> {
    let host = with_server()?;
    host.write("/tmp/build.py", BUILD);
    host.sh("python3 /tmp/build.py my_lib-1.9 my_lib-1.10 my_lib-2.0 tool-1.0; useradd -m dev
        rm -rf /root/.config/pip /root/.pip; install -d -o dev /srv/app");
    host.write("/etc/pip.conf", "[global]\nno-index = true\n");
    Some(host)
}

fn has(version: &str) -> String {
    format!("[ $(/srv/app/env/bin/python -Bm my_lib) = {version} ]")
}

#[test]
fn pip_installs_upgrades_and_removes_packages() {
    let Some(host) = with_wheels() else { return };
    // Compiling pip once saves a second in each run of it.
    host.sh("virtualenv -q --no-setuptools --no-wheel /srv/app/env; python3 -m compileall -q /srv/app/env");
    let pip = |arguments: &str| {
        format!("pip.installed bin_env: /srv/app/env, find_links: /tmp/wheels, {arguments}")
    };
    host.assert_converges(
        &pip("name: 'My.Lib >= 1, < 1.10'"),
        json!({"my-lib==1.9": "Installed"}),
        &has("1.9"),
    );
    host.assert_unchanged(&pip("name: my-lib"));
    host.assert_unchanged(&pip("pkgs: []"));
    let upgraded = pip("pkgs: ['my_lib<2', tool], upgrade: true, replace: true");
    let changes = json!({"my-lib==1.10": "Installed", "tool==1.0": "Installed"});
    let done = host.assert_converges(&upgraded, changes, &has("1.10"));
    assert!(done["warnings"].to_string().contains("`replace`"), "{done:#}");

    host.write("/etc/pip.conf", "[global]\nno-index = true\nfind-links = /tmp/wheels\n");
    let changes = json!({"my-lib": {"old": "1.10", "new": "2.0"}});
    let done = host.apply("pip.uptodate bin_env: /srv/app/env/bin/pip", false);
    assert_eq!(done["changes"], changes, "{done:#}");
    let removed = "pip.removed name: Tool, bin_env: /srv/app/env";
    host.assert_converges(removed, json!({"Tool": "Removed"}), "! /srv/app/env/bin/python -m tool");

    host.write("/tmp/salt/pins.txt", "my_lib==1.9\n");
    for changes in [json!({"requirements": true}), json!({})] {
        let done = host.apply(&pip("requirements: 'salt://pins.txt'"), false);
        assert_eq!((&done["result"], &done["changes"]), (&json!(true), &changes), "{done:#}");
    }
    for version in ["1.9", "2.0"] {
        let done = host.apply(&pip(&format!("name: my_lib=={version}, target: /srv/lib")), false);
        assert_eq!(done["changes"], json!({format!("my-lib=={version}"): "Installed"}), "{done:#}");
        host.sh(&format!("[ $(python3 /srv/lib/my_lib.py) = {version} ]"));
    }
    host.assert_all_fail(&[
        (&pip("name: absent"), "No matching distribution"),
        (&pip("name: my_lib=1"), "such as `name==1.2`"),
        (&pip("name: --editable=/"), "no `-` in front"),
        (&pip("name: tool, use_wheel: true"), "`use_wheel`"),
        ("pip.installed name: tool, bin_env: /srv/nothing", "not a virtualenv"),
    ]);
    host.assert_answers(&[("pip.list my bin_env=/srv/app/env", json!({"my-lib": "1.9"}))]);

    // This wrapper records pip's arguments.
    host.write("/etc/pip.conf", "");
    host.write(
        "/tmp/pip",
        "#!/bin/sh\necho \"$@\" >> /tmp/words; exec /srv/app/env/bin/pip \"$@\"",
    );
    host.sh("chmod +x /tmp/pip; mkdir /tmp/index; cp -r /tmp/wheels /tmp/index/tool");
    let site = "http://me:word@127.0.0.1:8000/private";
    let packages = format!("pkgs: [tool, '{site}/wheels/my_lib-2.0-py3-none-any.whl']");
    let done = host.apply(
        &format!("pip.installed {packages}, pip_bin: /tmp/pip, index_url: '{site}/index'"),
        false,
    );
    assert_eq!(
        done["changes"],
        json!({"tool==1.0": "Installed", "my-lib==2.0": "Installed"}),
        "{done:#}"
    );
    host.sh("grep install /tmp/words; ! grep word /tmp/words");
}

#[test]
fn a_virtualenv_is_created_for_its_user_and_gets_its_packages() {
    let Some(host) = with_wheels() else { return };
    let managed = |arguments: &str| {
        format!("virtualenv.managed name: /srv/app/env, find_links: /tmp/wheels, {arguments}")
    };
    let is_owned = format!("{}; [ -z \"$(find /srv/app ! -user dev)\" ]", has("1.9"));
    let changes = json!({"packages": {"new": ["my_lib==1.9"], "old": ""}});
    host.assert_converges(
        &managed("venv_bin: venv, runas: dev, pip_pkgs: [my_lib==1.9]"),
        changes,
        &is_owned,
    );
    host.write("/tmp/salt/pins.txt", "my_lib==2.0\n");
    let done = host.apply(&managed("user: dev, requirements: 'salt://pins.txt'"), false);
    assert_eq!(
        done["changes"],
        json!({"packages": {"new": ["my_lib==2.0"], "old": ["my_lib==1.9"]}}),
        "{done:#}"
    );
    let done = host.apply(&managed("clear: true, python: python3"), false);
    assert!(done["changes"]["cleared_packages"].to_string().contains("my_lib==2.0"), "{done:#}");

    // `clear` does not empty what is not an environment, and a failure leaves none behind.
    host.write(
        "/tmp/broken-venv",
        "#!/bin/sh\necho \"$@\"; mkdir -p $1/bin; touch $1/bin/python; exit 1",
    );
    host.sh("! /srv/app/env/bin/python -m my_lib; chmod +x /tmp/broken-venv; mkdir /srv/data; touch /srv/data/mine");
    for name in ["/srv/new", "/srv/data"] {
        let state =
            format!("virtualenv.managed name: {name}, venv_bin: /tmp/broken-venv, clear: true");
        host.assert_fails(&state, &format!("virtualenv: {name}"));
    }
    host.sh("[ ! -e /srv/new -a ! -e /srv/data/bin/python -a -e /srv/data/mine ]");
}
