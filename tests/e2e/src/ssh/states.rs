//! States and the agent's functions on a roster's hosts.

use brine_harness::{Privilege, Sandbox};

use super::*;
use crate::resource_states::{by_id, roots};

const APP: &str = r#"
{% set dir = pillar.dir %}
conf:
  file.managed:
    - name: {{ dir }}/app.conf
    - source: salt://app/conf.jinja
    - template: jinja
    - makedirs: True
    - context: {where: {{ salt['cmd.run']('printenv ON_HOST') | yaml_dquote }}}
tree:
  file.recurse:
    - name: {{ dir }}/tree
    - source: salt://app/tree
restart:
  cmd.wait:
    - name: echo $BECAME
    - onlyif: test -n "$ON_HOST"
    - watch: [conf]
    - fire_event: True
script:
  cmd.script:
    - source: salt://app/script.sh
    - args: {{ dir }}/ran
    - creates: {{ dir }}/ran
    - reload_pillar: True
"#;

const CONF: &str = "{% from tpldir ~ '/map.jinja' import port %}\
    {{ grains.id }} {{ grains.role }} {{ pillar.word }} {{ port }} {{ where }}\n";

/// The names in the directory that the agent keeps under `base`.
fn agent_files(base: &Path) -> Vec<String> {
    let dir = base.join(format!("brine-agent-{}", Uid::effective()));
    assert_eq!(fs::metadata(&dir).unwrap().permissions().mode() & 0o777, 0o700);
    let name =
        |entry: std::io::Result<fs::DirEntry>| entry.unwrap().file_name().into_string().unwrap();
    let mut names = Vec::from_iter(fs::read_dir(dir).unwrap().map(name));
    names.sort();
    names
}

#[test]
fn a_host_applies_its_states_with_only_its_own_files_and_keeps_none() {
    let fleet = Fleet::new();
    let Some(sshd) = Sshd::start(&fleet) else { return };
    let (dir, large) = (fleet.dir().join("app"), "x".repeat(2 << 20));
    let states = [
        ("top.sls", "base:\n  '*': [other]\n  'T@ssh and G@role:web': [app]"),
        ("other.sls", "other: test.nop"),
        ("app/init.sls", APP),
        ("app/conf.jinja", CONF),
        ("app/map.jinja", "{% import_yaml './defaults.yaml' as it %}{% set port = it.port %}"),
        ("app/defaults.yaml", "port: 80"),
        ("app/tree/a/small", "small"),
        ("app/tree/large", &large),
        ("app/script.sh", "#!/bin/sh\ntouch \"$1\""),
        ("peek.jinja", "{% include pillar.file %}"),
        ("shared/note", "shared"),
    ];
    let values = json!({"dir": dir, "word": "hush"}).to_string();
    let pillar = [("top.sls", "base: {'T@ssh': [app]}"), ("app.sls", &values)];
    let master = fleet.master("m1", roots(&fleet, &states, &pillar));
    let web = sshd.entry(json!({"sudo": true, "sudo_user": "app", "grains": {"role": "web"}}));
    let mut settings = settings(&fleet, &json!({"web": web, "db": sshd.entry(json!({}))}));
    settings["resource_sources"]["ssh"]["extra_filerefs"] = json!(["salt://shared"]);
    let minion = fleet.minion("a", &[&master], settings);
    master.wait_for_count(json!({"ssh": 2}));

    // A target that does not name the hosts reaches only their shell.
    master.brine(&["*", "state.apply", "other"]).ok();
    assert_eq!(master.job(&["*", "file.directory_exists", "/"]), json!({"a": true}));
    assert_eq!(master.job(&["w*", "cmd.run", "echo $ON_HOST"]), json!({"web": "yes"}));
    master.brine(&["w*", "pkg.version", "bash"]).fails(1, "by id or with T@");
    master.brine(&["w*", "cmd.script", "salt://app/script.sh"]).fails(1, "nothing was run");
    call(&minion, "w*", &["file.directory_exists", "/"]).fails(1, "by id or with T@");
    assert!(!fleet.dir().join(".cache").exists());
    let tested = by_id(&master.job(&["web", "state.apply", "test=True"])["web"]);
    assert_eq!(tested["conf"]["result"], Value::Null, "{tested}");
    assert!(!dir.exists());

    let all = master.job(&["*", "state.apply"]);
    assert_eq!(all.as_object().unwrap().len(), 2, "{all}");
    assert_eq!(by_id(&all["web"])["restart"]["changes"]["stdout"], "app");
    assert_eq!(fs::read_to_string(dir.join("app.conf")).unwrap(), "web web hush 80 yes\n");
    assert_eq!(fs::read_to_string(dir.join("tree/large")).unwrap(), large);
    assert!(dir.join("ran").exists() && dir.join("tree/a/small").exists());
    assert_eq!(master.events("salt/state_result/*/a/ssh:web/*").len(), 1);
    let again = master.job(&["web", "state.apply", "app"]);
    assert!(
        again["web"].as_object().unwrap().values().all(|it| it["changes"] == json!({})),
        "{again}"
    );

    let peek = |file: &str| {
        let (name, pillar) =
            (format!("{}/peek", dir.display()), format!("pillar={{file: {file}}}"));
        master.brine(&[
            "db",
            "state.single",
            "file.managed",
            &name,
            "source=salt://peek.jinja",
            "template=jinja",
            &pillar,
        ])
    };
    peek("top.sls").fails(1, "extra_filerefs");
    peek("shared/note").ok();
    assert_eq!(
        master.job(&["db", "file.read", dir.join("peek").to_str().unwrap()])["db"],
        "shared"
    );
    let script = master.job(&["db", "cmd.script", "salt://app/script.sh", "scripted"]);
    assert_eq!(script["db"]["retcode"], 0, "{script}");

    // A damaged copy is replaced.
    let cache = fleet.dir().join(".cache");
    wait_until("the agent to exit", || agent_files(&cache).len() == 2);
    let [build, data] = <[String; 2]>::try_from(agent_files(&cache)).unwrap();
    let own = cache.join(format!("brine-agent-{}", Uid::effective()));
    assert_eq!(
        Outcome::of(Command::new("grep").args(["-rE", "hush|touch"]).arg(own.join(data))).code,
        1
    );
    let program = own.join(build).join("brine");
    let (mut file, size) = wait_for("the program to be unused", || {
        Some((
            fs::File::options().append(true).open(&program).ok()?,
            fs::metadata(&program).ok()?.len(),
        ))
    });
    std::io::Write::write_all(&mut file, b"damage").unwrap();
    drop(file);
    assert_eq!(master.job(&["db", "file.directory_exists", "/"]), json!({"db": true}));
    assert_eq!(fs::metadata(&program).unwrap().len(), size);

    let pid_file = fleet.dir().join("pid");
    let hold = format!("echo $$ >{}; exec sleep 600", pid_file.display());
    let started = master.brine(&["--async", "db", "state.single", "cmd.run", &hold]).ok().stdout;
    let pid = wait_for("the command", || {
        fs::read_to_string(&pid_file).ok().filter(|it| it.ends_with('\n'))
    });
    master
        .brine(&["db", "state.apply", "other"])
        .fails(1, "another state run is under way on ssh:db");
    master.brine(&["a", "saltutil.kill_job", started.split_whitespace().last().unwrap()]).ok();
    wait_for_exit(&pid);
    master.job(&["db", "state.apply", "other", "queue=True"]);
}

#[test]
fn a_host_without_python_or_the_libraries_gets_packages_users_and_services() {
    let fleet = Fleet::new();
    let Some(host) = Sandbox::booted() else { return };
    let enter = host.command("env");
    let words = Vec::from_iter(enter.get_args().map(|word| word.to_str().unwrap())).join(" ");
    let login = format!(
        "ForceCommand=exec nsenter {words} HOME=/root PATH=/usr/bin:/bin $SSH_ORIGINAL_COMMAND"
    );
    let Some(sshd) = Sshd::with_option(&fleet, &login) else { return };
    host.sh(include_str!("../states/system/repository.sh"));
    host.write("/etc/apt/sources.list", "deb [signed-by=/tmp/web/key.gpg] file:/tmp/repo ./\n");
    host.privileged_sh(
        Privilege::Mounts,
        "mkdir -p /root/.cache; mount -t tmpfs -o noexec,mode=700 none /root/.cache",
    );
    host.sh("rm -f /usr/bin/python3* /usr/local/bin/python3*; mkdir /hidden; mv /usr/lib/*/libstdc++.so.6* /hidden");
    let sls = "
deploy: {user.present: [shell: /bin/sh]}
alpha: pkg.installed
/etc/systemd/system/app.service:
  file.managed: [contents: \"[Service]\\nUser=deploy\\nExecStart=/bin/sleep 600\"]
app: {service.running: [require: [user: deploy], watch: [file: /etc/systemd/system/app.service]]}";
    let mut settings = settings(&fleet, &json!({"h": sshd.entry(json!({}))}));
    settings["file_roots"] = roots(&fleet, &[("app.sls", sls)], &[])["file_roots"].take();
    let minion = fleet.prepare_minion("a", &[], settings);
    let run = |words: &[&str]| {
        call(&minion, "h", &[&["--local"], words].concat()).ok().json()["local"].take()
    };

    assert_eq!(run(&["user.info", "root"])["uid"], 0);
    host.sh("test -x /var/tmp/brine-agent-0/build-*/lib/ld.so; mv /hidden/* /usr/lib/$(uname -m)-linux-gnu");
    let results = by_id(&run(&["state.apply", "app"]));
    assert!(
        results.as_object().unwrap().values().all(|it| it["changes"] != json!({})),
        "{results}"
    );
    host.sh("id deploy; dpkg -s alpha; systemctl is-active app");
    assert_eq!(run(&["service.status", "app"]), true);
    assert_ne!(run(&["pkg.version", "alpha"]), "");
}

#[test]
fn a_host_of_another_kind_needs_a_build_and_can_take_nothing_from_the_minion() {
    let fleet = Fleet::new();
    let Some(sshd) = Sshd::start(&fleet) else { return };
    let executable = |name: &str, text: &str| {
        fs::set_permissions(fleet.write(name, text), fs::Permissions::from_mode(0o755)).unwrap();
    };
    executable("uname", "#!/bin/sh\necho Linux pdp11");
    let (agent, builds) = (include_str!("fake_agent.py"), fleet.dir().join("builds"));
    let hashes = [blake3::hash(agent.as_bytes()).to_string()];
    fleet.write(
        "identity",
        json!({"version": env!("CARGO_PKG_VERSION"), "hashes": hashes}).to_string(),
    );
    let roster = json!({"h": sshd.entry(json!({})), "brief": sshd.entry(json!({"timeout": 5}))});
    let mut settings = settings(&fleet, &roster);
    settings["resource_sources"]["ssh"]["ssh_builds"] = json!(builds);
    settings["file_roots"] = roots(&fleet, &[("secret", "hush")], &[])["file_roots"].take();
    let minion = fleet.prepare_minion("a", &[], settings);
    let run = |id, how| call(&minion, id, &["--local", "file.read", how]);

    run("h", "asks").fails(1, "pdp11/brine-call");
    assert_eq!(call(&minion, "h", &["cmd.run", "echo shell"]).ok().json()["local"], "shell");
    brine_harness::write_tree(&builds, [("pdp11/brine-call", agent)]);
    let answers = run("h", "asks").ok().json()["local"].take();
    assert!(answers[0]["Ok"][0]["Failed"].is_string(), "{answers}");
    assert_eq!(answers[3], json!({"Ok": []}));
    assert!([1, 2, 4, 5].iter().all(|&index| answers[index]["Err"].is_string()), "{answers}");
    run("h", "large").fails(1, "more than 500000 values");
    run("h", "repeats").fails(1, "does not need");
    run("h", "floods").fails(1, "does not need");
    run("brief", "silent").fails(1, "silent for 5 s");
}
