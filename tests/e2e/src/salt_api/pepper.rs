//! salt-pepper, unchanged, as a command and as a library, over TLS.

use std::process::Command;

use brine_harness::{Api, Fleet, Outcome, program, require};
use serde_json::json;

use super::master;

const LIBRARY: &str = r#"
import json, os, pepper
api = pepper.Pepper(os.environ["SALTAPI_URL"])
login = api.login("admin", os.environ["SALTAPI_PASS"], "file")
jid = api.local_async("web1", "test.echo", ["late"])["return"][0]["jid"]
while not (late := api.lookup_jid(jid)["return"][0]):
    pass
print(json.dumps({
    "user": login["user"],
    "local": api.local("os:*", "test.echo", kwarg={"text": "hi"}, expr_form="grain", timeout=30),
    "batch": api.local_batch("*", "test.ping"),
    "late": late,
    "runner": api.runner("manage.up"),
    "wheel": api.wheel("key.list_all")["return"][0]["data"]["return"]["minions"],
}))
"#;

#[test]
fn pepper_works_as_a_command_and_as_a_library() {
    let programs = program("brine").parent().unwrap().with_file_name("api-clients").join("bin");
    require!(
        programs.join("pepper").exists(),
        "salt-pepper, which tests/install-api-clients installs"
    );
    let fleet = Fleet::new();
    let master = master(&fleet, json!({"api": {"disable_ssl": false}}));
    let _minion = fleet.minion("web1", &[&master], json!({}));
    let run = |name: &str, user: &str, arguments: &[&str]| {
        let mut command = Command::new(programs.join(name));
        command
            .env_clear()
            .env("HOME", fleet.dir())
            .env("SSL_CERT_FILE", master.pki_dir().join("api.crt"));
        command.env("SALTAPI_URL", format!("https://{}", Api::of(&master).address));
        command.envs([
            ("SALTAPI_USER", user),
            ("SALTAPI_PASS", Api::PASSWORD),
            ("SALTAPI_EAUTH", "file"),
        ]);
        Outcome::of(command.args(arguments))
    };
    let pepper =
        |arguments: &[&str]| run("pepper", "admin", arguments).ok().json()["return"][0].take();

    for flags in [&[][..], &["-L"], &["--batch", "1"], &["--run-uri"], &["--make-token"]] {
        let answer = pepper(&[flags, &["web1", "test.echo", "text=hi"]].concat());
        assert_eq!(answer["web1"]["ret"], "hi", "{flags:?}");
    }
    let jid = pepper(&["web1", "test.ping"])["web1"]["jid"].take();
    let lookup = ["--client=runner", "jobs.lookup_jid", &format!("jid={}", jid.as_str().unwrap())];
    assert_eq!(pepper(&lookup)["data"]["return"], json!({"web1": true}));
    assert_eq!(pepper(&["--client=wheel", "key.finger", "match=web1"])["data"]["success"], true);
    assert_eq!(pepper(&["web1", "cmd.run", "exit 3"])["web1"]["retcode"], 3);
    run("pepper", "junior", &["web1", "grains.items"]).fails(1, "Authentication denied");

    let ping = json!({"return": [{"web1": true}]});
    let expected = json!({
        "user": "admin", "local": {"return": [{"web1": "hi"}]}, "batch": ping, "late": {"web1": "late"},
        "runner": {"return": [["web1"]]}, "wheel": ["web1"],
    });
    assert_eq!(run("python", "admin", &["-c", LIBRARY]).ok().json(), expected);
}
