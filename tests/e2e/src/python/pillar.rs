//! Code in pillar: `#!py`, custom modules and `ext_pillar` modules.

use std::path::{Path, PathBuf};
use std::process::Command;

use brine_harness::{
    Fleet, Master, Minion, Repository, Server, program, require, wait_until, write_tree,
};
use serde_json::{Value, json};

const TOP: (&str, &str) = ("pillar/top.sls", "base: {'*': [app]}");

/// Writes the files, and returns the settings that serve those under `pillar` and `salt`.
fn trees(fleet: &Fleet, files: &[(&str, &str)], mut settings: Value) -> Value {
    let root = fleet.dir().join("srv");
    let files = files.iter().chain(&[("salt/.keep", ""), ("pillar/.keep", "")]);
    let with_root = |text: &str| text.replace("@SRV@", root.to_str().unwrap());
    write_tree(&root, files.map(|(path, text)| (path, with_root(text))));
    settings["pillar_roots"] = json!({"base": [root.join("pillar")]});
    settings["file_roots"] = json!({"base": [root.join("salt")]});
    serde_json::from_str(&with_root(&settings.to_string())).unwrap()
}

fn minion(fleet: &Fleet, id: &str, master: &Master) -> Minion {
    fleet.prepare_minion(
        id,
        &[master],
        json!({"pillar_mask_output": false, "grains": {"role": "db"}}),
    )
}

fn items(minion: &Minion) -> Value {
    minion.call(&["--timeout=30", "--out=json", "pillar.items"]).json()["local"].take()
}

/// The error that a minion gets in place of its whole pillar.
#[track_caller]
fn error(minion: &Minion) -> String {
    let items = items(minion);
    assert_eq!(items.as_object().unwrap().len(), 1, "{items}");
    items["_errors"][0].as_str().unwrap_or_else(|| panic!("{items}")).to_owned()
}

/// A directory that `tests/install-salt` fills.
fn installed(name: &str) -> PathBuf {
    program("brine").parent().unwrap().with_file_name(name)
}

const CODE: &[(&str, &str)] = &[
    ("pillar/top.sls", "#!py\ndef run():\n    return {'base': {__grains__['id']: ['app', 'own']}}"),
    (
        "pillar/app.sls",
        "who: {{ salt['site.who']() }} {{ salt.site.who() }}
shell: {{ salt['cmd.run']('echo a | tr a b') }}
digest: {{ salt['hashutil.md5_digest']('x') }}
absent: {{ 'site.nothing' in salt }}
list: [roots]
private: 1",
    ),
    (
        "pillar/own.sls",
        "#!py\nimport os\ndef run():
    return {'own': [__salt__['grains.get']('role'), __salt__['cmd.run']('echo $HOME'), __sls__,
        __salt__['hashutil.base64_b64encode']('x'), __salt__['config.get']('site:name'),
        'gitfs_password' in __opts__, os.path.exists('@SRV@/flag')]}",
    ),
    (
        "salt/_modules/site.py",
        "calls = []\ndef who():\n    calls.append(1)
    return __utils__['text.join'](__grains__['id'], len(calls))",
    ),
    ("salt/_modules/hashutil.py", "def md5_digest(text):\n    return 'overridden'"),
    ("salt/_utils/text.py", "def join(*parts):\n    return '-'.join(map(str, parts))"),
    (
        "salt/_pillar/echo.py",
        "def ext_pillar(minion_id, pillar, *args, **kwargs):
    pillar.pop('private', None)
    return {'list': [[minion_id, len(pillar['list']), args, kwargs]]}",
    ),
    ("ext/pillar/nothing.py", "def ext_pillar(minion_id, pillar, argument):\n    pass"),
];

#[test]
fn code_in_pillar_runs_for_each_minion_on_a_master_and_without_one() {
    let fleet = Fleet::new();
    let settings = json!({
        "pillar_python": true, "pillar_merge_lists": true, "site": {"name": "oslo"},
        "extension_modules": "@SRV@/ext", "gitfs_password": "hunter2",
        "ext_pillar": [{"echo": "one"}, {"nothing": null}, {"echo": [1, 2]}, {"echo": {"a": 1}}],
    });
    let settings = trees(&fleet, CODE, settings);
    let expected = |id: &str, flag: bool| {
        json!({
            "who": format!("{id}-1 {id}-2"), "shell": "b", "digest": "overridden", "absent": false,
            "list": ["roots", [id, 1, ["one"], {}], [id, 2, [1, 2], {}], [id, 3, [], {"a": 1}]],
            "own": ["db", "$HOME", "own", "eA==", "oslo", false, flag],
        })
    };
    let master = fleet.master("m1", settings.clone());
    let [a, b] = ["a", "b"].map(|id| minion(&fleet, id, &master));
    assert_eq!([items(&a), items(&b)], [expected("a", false), expected("b", false)]);
    fleet.write("srv/flag", "");
    assert_eq!(items(&a), expected("a", true));

    let mut local = minion(&fleet, "c", &master);
    local.configure(settings);
    local.configure(json!({"file_client": "local"}));
    assert_eq!(items(&local), expected("c", true));
    local.configure(json!({"pillar_python": false, "ext_pillar": []}));
    assert!(error(&local).contains("pillar_python: true"));
}

#[test]
fn without_the_setting_no_code_runs_and_each_error_names_it() {
    let fleet = Fleet::new();
    let module = ("salt/_modules/site.py", "open('@SRV@/ran', 'w')\ndef who(): pass");
    let settings = trees(&fleet, &[TOP, module], json!({}));
    let master = fleet.master("m1", settings);
    let minion = minion(&fleet, "a", &master);
    let ran = fleet.dir().join("srv/ran");
    for text in [
        format!("#!py\nopen({ran:?}, 'w')\ndef run(): return {{}}"),
        format!("a: {{{{ salt['cmd.run']('touch {}') }}}}", ran.display()),
        "a: {{ salt.site.who() }}".into(),
        r##"a: {{ salt.slsutil.renderer(string="#!py\ndef run(): return 1") }}"##.into(),
    ] {
        fleet.write("srv/pillar/app.sls", &text);
        assert!(error(&minion).contains("pillar_python: true"), "{text}");
        let shown = master.run(&["pillar.show_pillar", "a"]);
        assert!(shown.code == 1 && shown.stdout.contains("pillar_python: true"), "{shown:?}");
    }
    assert!(!ran.exists() && !master.data_dir().join("extmods").exists());
    let other = fleet.prepare_master("m2", json!({"ext_pillar": [{"stack": "/srv/stack.cfg"}]}));
    other.client("brine-master", &["--check-config"]).fails(1, "pillar_python: true");
}

#[test]
fn a_failure_is_an_error_that_shows_a_minion_no_secret() {
    let fleet = Fleet::new();
    let settings = json!({"pillar_python": true, "ext_pillar": [{"site": null}]});
    let mut master =
        fleet.master("m1", trees(&fleet, &[TOP, ("pillar/app.sls", "a: 1")], settings));
    let minion = minion(&fleet, "a", &master);
    let check = |master: &Master, for_minion: &str, for_operator: &str| {
        let error = error(&minion);
        assert!(error.contains(for_minion) && !error.contains("other"), "{error}");
        let shown = master.run(&["--out=json", "pillar.show_pillar", "a"]).stdout;
        assert!(shown.contains(for_operator) && !shown.contains("hunter2"), "{shown}");
    };
    check(&master, "ext_pillar site", "not in _pillar");
    for (body, problem) in [
        (
            "raise ValueError('other' if 'hunter2' else 0)",
            "_pillar/site.py, line 2: ValueError: other",
        ),
        ("return ['hunter2']", "must return a map"),
        ("return {'a': object()}", "object"),
        ("import os; os._exit(3)", "status 3"),
        ("password = 'hunter2' +", "SyntaxError"),
    ] {
        let text = format!("def ext_pillar(minion_id, pillar, _):\n    {body}");
        write_tree(&fleet.dir().join("srv/salt"), [("_pillar/site.py", text)]);
        check(&master, "ext_pillar site", problem);
    }
    fleet.write("srv/pillar/app.sls", "#!py\ndef run():\n    return {'hunter2': {}['other']}");
    check(&master, "app.sls", "app.sls, line 3: KeyError");
    assert!(!master.log().contains("hunter2"));

    // The template's test would only be false, and the pillar partial.
    fleet.write("srv/pillar/app.sls", "a: {{ 'site.who' in salt }}");
    write_tree(&fleet.dir().join("srv/salt"), [("_modules/site.py", "def who(): pass")]);
    master.configure(json!({"python": "/absent/python3", "ext_pillar": []}));
    master.restart();
    check(&master, "code has an error", "/absent/python3");
}

#[test]
fn code_that_hangs_holds_one_worker_until_its_timeout() {
    let fleet = Fleet::new();
    let hangs = "#!py\nimport os, time\ndef run():
    open('@SRV@/' + __grains__['id'], 'w').write(str(os.getpid()))
    while not os.path.exists('@SRV@/end'):
        time.sleep(0.02)
    return {'a': __grains__['id']}";
    let top = ("pillar/top.sls", "base: {'hung*': [hangs], plain: [app]}");
    let files = [top, ("pillar/hangs.sls", hangs), ("pillar/app.sls", "a: {{ grains.id }}")];
    let settings =
        json!({"pillar_python": true, "pillar_python_workers": 2, "pillar_python_timeout": 600});
    let mut master = fleet.master("m1", trees(&fleet, &files, settings));
    let ids = ["hung1", "hung2", "hung3", "hung4"];
    let started = || ids.iter().filter(|id| fleet.dir().join("srv").join(id).exists()).count();
    let (hung, plain) =
        (ids.map(|id| minion(&fleet, id, &master)), minion(&fleet, "plain", &master));
    std::thread::scope(|scope| {
        let waiting = hung.each_ref().map(|minion| scope.spawn(move || items(minion)));
        wait_until("both workers to be taken", || started() >= 2);
        assert_eq!((items(&plain), started()), (json!({"a": "plain"}), 2));
        fleet.write("srv/end", "");
        assert_eq!(waiting.map(|thread| thread.join().unwrap()), ids.map(|id| json!({"a": id})));
    });

    std::fs::remove_file(fleet.dir().join("srv/end")).unwrap();
    master.configure(json!({"pillar_python_timeout": 0.5, "pillar_safe_render_error": false}));
    master.restart();
    assert!(error(&hung[0]).contains("pillar_python_timeout"));
    let pid = std::fs::read_to_string(fleet.dir().join("srv/hung1")).unwrap();
    wait_until("the worker to end", || !Path::new("/proc").join(&pid).exists());
}

#[test]
fn modules_and_git_remotes_merge_in_their_listed_order_from_one_commit() {
    let fleet = Fleet::new();
    let repository = Repository::new(&fleet, "site");
    let commit = |version: u32| {
        let module = format!(
            "def ext_pillar(minion_id, pillar, name):\n    return {{'order': [name + '{version}']}}"
        );
        let app = format!("order: [git{version}]");
        repository.commit(&[TOP, ("pillar/app.sls", &app), ("salt/_pillar/mark.py", &module)]);
    };
    commit(1);
    let remote = json!({format!("main {}", repository.url()): [{"root": "pillar"}]});
    let settings = json!({
        "pillar_python": true, "pillar_merge_lists": true, "git_pillar_base": "main",
        "ext_pillar": [{"mark": "before"}, {"git": [remote]}, {"mark": "after"}], "ext_pillar_first": true,
        "fileserver_backend": ["gitfs"], "gitfs_remotes": [repository.url()], "gitfs_base": "main",
        "gitfs_root": "salt",
    });
    let app = (
        "pillar/app.sls",
        "order: [roots]\nminions: {{ salt.saltutil.runner('mine.get', tgt='*', fun='x') }}",
    );
    let master = fleet.master("m1", trees(&fleet, &[TOP, app], settings));
    let minion = minion(&fleet, "a", &master);
    assert_eq!(
        items(&minion),
        json!({"order": ["before1", "git1", "after1", "roots"], "minions": {}})
    );
    commit(2);
    master.answer(&["git_pillar.update"]);
    assert_eq!(items(&minion)["order"], json!(["before2", "git2", "after2", "roots"]));
}

#[test]
fn salts_own_modules_give_their_data_or_an_error() {
    let python = installed("salt").join("bin/python");
    require!(python.exists(), "Salt, from tests/install-salt");
    let fleet = Fleet::new();
    let files = [
        ("stack/stack.cfg", "{{ __grains__['role'] }}.yml"),
        ("stack/db.yml", "stack: {{ minion_id }} {{ __salt__['grains.get']('role') }}"),
        ("tree/hosts/a/files/key", "of a"),
        ("tree/nodegroups/databases/files/group", "of databases"),
        ("tree/nodegroups/webs/files/other", "of webs"),
        ("a.yaml", "command: of a"),
    ];
    let settings = json!({
        "pillar_python": true, "python": python, "nodegroups": {"databases": "G@role:db", "webs": ["w1", "w2"]},
        "ext_pillar": [
            {"stack": "@SRV@/stack/stack.cfg"},
            {"file_tree": {"root_dir": "@SRV@/tree"}},
            {"cmd_yaml": "cat @SRV@/%s.yaml"},
        ],
    });
    let master = fleet.master("m1", trees(&fleet, &files, settings));
    let a = minion(&fleet, "a", &master);
    let files = json!({"key": "of a", "group": "of databases"});
    assert_eq!(items(&a), json!({"stack": "a db", "files": files, "command": "of a"}));
    // Salt would leave out the data of the command, and then of the directory.
    assert!(error(&minion(&fleet, "b", &master)).contains("ext_pillar cmd_yaml"));
    master
        .run(&["pillar.show_pillar", "a.yaml #", "role=db"])
        .fails(1, "special in a path or a command");
    std::fs::remove_dir_all(fleet.dir().join("srv/tree")).unwrap();
    assert!(error(&a).contains("ext_pillar file_tree"));
}

#[test]
fn vault_is_read_with_the_policies_of_each_minion() {
    let (python, extension) = (installed("salt").join("bin/python"), installed("salt-vault"));
    require!(
        python.exists() && extension.exists(),
        "Salt and saltext.vault, from tests/install-salt"
    );
    let fleet = Fleet::new();
    let (address, mut mock) = (fleet.free_address(), Command::new(&python));
    mock.args([
        "-c",
        include_str!("vault_mock.py"),
        &address.ip().to_string(),
        &address.port().to_string(),
    ]);
    let _vault = Server::start(mock, address);
    let settings = json!({
        "pillar_python": true, "python": python,
        "vault": {"server": {"url": format!("http://{address}")}, "auth": {"token": "hvs.master"}},
        "ext_pillar": [{"vault": "secret/{minion}"}, {"vault": {"path": "secret/a", "nesting_key": "more"}}],
    });
    let app =
        ("pillar/app.sls", "template: {{ salt['vault.read_secret']('secret/shared', 'shared') }}");
    let mut master = fleet.prepare_master("m1", trees(&fleet, &[TOP, app], settings));
    master.set_env("PYTHONPATH", extension.to_str().unwrap());
    master.start();
    assert_eq!(
        items(&minion(&fleet, "a", &master)),
        json!({"template": "secret of shared", "a": "secret of a", "more": {"a": "secret of a"}})
    );
    assert!(error(&minion(&fleet, "b", &master)).contains("ext_pillar vault"));
    assert!(!master.log().contains("hvs.master"));
}
