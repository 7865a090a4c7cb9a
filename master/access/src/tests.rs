//! What rules admit, and how malformed ones are reported.

use brine_matchers::Nodegroups;
use brine_runtime::arguments::{self, compound};
use brine_runtime::config::{Role, Settings};
use brine_runtime::yaml;
use brine_wire::value::{Value, json};
use brine_wire::{Argument, Call, codec};

use crate::{Need, Origin, Perms, Policy, Principal, Rights, Via, Who};

pub(crate) fn perms(list: &str) -> Perms {
    Perms::parse(&yaml::load(list).unwrap()).unwrap()
}

fn rights(list: &str) -> Rights {
    Rights::full().within(vec![perms(list)])
}

pub(crate) fn call(line: &str) -> Call {
    let words = Vec::from_iter(line.split(' ').map(str::to_owned));
    arguments::parse(&words[0], &words[1..])
}

fn policy(text: &str) -> anyhow::Result<Policy> {
    let dir = tempfile::tempdir()?;
    std::fs::write(dir.path().join("master"), text)?;
    Policy::read(&Settings::load(Some(dir.path()), Role::Master)?, &Nodegroups::default())
}

fn user(name: &str, groups: &[&str]) -> Principal {
    let groups = groups.iter().map(|&group| group.to_owned()).collect();
    let who = Who::User { name: name.into(), eauth: "pam".into(), groups };
    Principal::new(who, Via::Http, Origin::Master)
}

#[test]
fn a_pattern_covers_the_whole_name_and_its_dot_is_a_dot() {
    for (pattern, admitted, refused) in [
        ("test.ping", "test.ping", "test.ping2 test_ping xtest.ping test.ping\n"),
        ("test.ping$", "test.ping", "test.ping\n"),
        ("sys.*", "sys.doc", "system.reboot sys sys.doc,cmd.run"),
        (r"sys\..*", "sys.doc", "system.reboot"),
        ("(sys|test).*", "sys.doc test.ping", "system.reboot testinfra.file"),
        ("sys.*|test.*", "sys.doc test.ping", "system.reboot testinfra.file"),
        ("(?:sys.*|test.*)", "sys.doc test.ping", "system.reboot testinfra.file"),
        ("(?i)SYS.+", "sys.doc", "system.reboot"),
        ("pkg.(install|remove)", "pkg.remove", "pkg.removed pkg_install"),
        ("pkg.list.*", "pkg.list_pkgs", "pkg.install"),
        ("pkg.list_*", "pkg.list_pkgs", "pkg.list"),
        (".*.get", "grains.get", "grains.get_or_set"),
        ("^(?!sys.*).*", "test.ping", "sys.doc system.reboot"),
        (r"(?!cmd\.).*", "test.ping", "cmd.run"),
        ("test.[a-p]+", "test.echo", "test.sleep"),
    ] {
        let rights = Rights::full().within(vec![Perms::parse(&json!([pattern])).unwrap()]);
        for (names, expected) in [(admitted, true), (refused, false)] {
            for name in names.split(' ') {
                assert_eq!(rights.hosts_for_function(name).is_all(), expected, "{pattern} {name}");
            }
        }
    }
}

#[test]
fn limits_admit_no_argument_that_they_do_not_list() {
    let rights = rights(
        "- '*':
          - a.one: {args: ['nginx|[0-9]+']}
          - a.any: {args: [null]}
          - a.second: {args: ['', y]}
          - a.keys: [{kwargs: {test: true, name: 'x.*'}}, {kwargs: {test: 'False'}}]
          - a.none: {args: []}",
    );
    let admits = |call: &Call| rights.hosts_for(call).is_all();
    for line in [
        "a.one nginx",
        "a.one 007",
        "a.any x",
        "a.second x y",
        "a.keys name=xy test=True",
        "a.keys test=false",
        "a.none",
    ] {
        assert!(admits(&call(line)), "{line}");
    }
    for line in [
        "a.one",
        "a.one nginx2",
        "a.one nginx\n",
        "a.one nginx more",
        "a.one nginx runas=root",
        "a.one name=nginx",
        "a.keys name=xy",
        "a.keys name=xy test=False",
        "a.keys x name=xy test=True",
        "a.none x",
    ] {
        assert!(!admits(&call(line)), "{line}");
    }
    let with = |function: &str, value: Value, typed: Option<&str>| {
        let args = vec![Argument { value, typed: typed.map(str::to_owned) }];
        Call { function: function.into(), args, kwargs: Vec::new() }
    };
    assert!(!admits(&with("a.any", json!("runas=root"), None)));
    assert!(!admits(&with("a.any", json!({"__kwarg__": true, "runas": "root"}), None)));
    assert!(!admits(&with("a.one", json!("sshd"), Some("nginx"))));
    assert!(!admits(&with("a.one", json!("nginx"), Some("sshd"))));
}

#[test]
fn a_compound_call_needs_each_function_on_each_host() {
    let rights = rights("[a.x, {'web*': [b.x]}, {db: [b.x, c.x]}]");
    let hosts = |lines: [&str; 2]| rights.hosts_for(&compound::join(&lines.map(call)));
    assert!(hosts(["a.x", "a.x 1"]).is_all());
    assert!(hosts(["a.x", "d.x"]).is_none());
    assert_eq!(format!("{:?}", hosts(["b.x", "c.x"]).clauses()), r#"[["db", "web*"], ["db"]]"#);
}

#[test]
fn a_runner_that_acts_as_the_master_must_be_named() {
    for (list, granted, named) in [
        ("['.*']", false, false),
        ("['@wheel', '@jobs']", false, false),
        ("['@runner']", true, false),
        ("['.*', '@runners']", true, false),
        ("[{'@runner': ['.*']}]", true, false),
        ("[{'@runner': ['[a-z._]+']}]", true, false),
        ("[{'@runner': ['cluster.*']}]", true, true),
        ("['@cluster']", true, true),
        ("[{'@cluster': [status]}]", true, true),
        ("[{'@cluster': [stat]}]", false, false),
        ("['.*', '@runner', '@wheel']", true, true),
        ("[{'web*': ['.*']}, '@runner', '@wheel']", true, false),
    ] {
        let may = |need| rights(list).may_run("cluster.status", need);
        assert_eq!((may(Need::Granted), may(Need::Named)), (granted, named), "{list}");
    }
    assert!(rights("['@key']").may_wheel("key.accept"));
    assert!(!rights("['.*', '@runner']").may_wheel("key.accept"));
}

#[test]
fn a_user_has_the_rules_of_their_name_and_groups_or_else_the_default() {
    let text = "external_auth:
        pam: {^model: x, '*': [all.x], john.doe: [john.x], 'dev_*': [dev.x], 'ops%': [ops.x], 'qa[0-9]+': [qa.x]}\n";
    let shown = |policy: &Policy, name, groups: &[&str]| {
        Value::from(policy.rights(&user(name, groups)).shown())
    };
    let strict = policy(text).unwrap();
    assert_eq!(shown(&strict, "john.doe", &["ops"]), json!(["john.x", "ops.x"]));
    assert_eq!(shown(&strict, "dev_a", &[]), json!(["dev.x"]));
    assert_eq!(shown(&strict, "qa12", &[]), json!(["qa.x"]));
    for name in ["john-doe", "dev", "ops%", "ops", "qa1x", "^model", "john.doe\n"] {
        assert_eq!(shown(&strict, name, &[]), json!(["all.x"]), "{name}");
    }
    let permissive = policy(&format!("{text}permissive_acl: true")).unwrap();
    assert_eq!(shown(&permissive, "dev_a", &[]), json!(["all.x", "dev.x"]));
    assert!(policy("").unwrap().rights(&user("root", &[])).is_empty());
}

#[test]
fn the_blacklist_overrides_every_rule() {
    let policy = policy(
        "external_auth: {pam: {'*': ['.*']}}
publisher_acl_blacklist: {users: ['^(?!a).*$'], modules: ['cmd.*', test.echo]}",
    );
    let (policy, both) = (policy.unwrap(), compound::join(&["test.ping", "cmd.run x"].map(call)));
    let may = |who: &Principal, call: &Call| policy.rights(who).hosts_for(call).is_all();
    assert!(may(&user("ann", &[]), &call("test.ping")));
    assert!(!may(&user("bob", &[]), &call("test.ping")));
    assert!(!may(&user("ann", &[]), &both));
    assert!(!may(&Principal::reactor("a.sls".into()), &call("test.echo")));
}

#[test]
fn a_malformed_rule_is_reported_with_its_line() {
    for (rule, problem) in [
        ("'test.('", "regex cannot be used"),
        ("'a)|(b'", "regex cannot be used"),
        ("'*'", "write `.*`"),
        ("'[test.*, @jobs]'", "quote each rule"),
        ("test.ping,state.apply", "write a list"),
        ("{web: [pkg]}", "write `pkg.*`"),
        ("'@jobs.active'", "expected a module"),
        ("{a: [x.y], b: [x.y]}", "second key"),
        ("web:", "expected a list of functions"),
        ("[a.b]", "expected a function"),
        ("{web: ['@runner']}", "rule of its own"),
        ("{a.b: {args: [x]}}", "goes under a target"),
        ("{web: [{a.b: {arg: [x]}}]}", "expected `args` or `kwargs`"),
        ("{web: [{a.b: {args: [[x]]}}]}", "expected a regex"),
        ("{'N@none': [a.b]}", "none"),
        ("{'a and': [a.b]}", "and"),
        ("{'ldap(OU=x)': [a.b]}", "LDAP"),
    ] {
        let error = policy(&format!("publisher_acl:\n  ann:\n    - test.ping\n    - {rule}\n"));
        let error = error.unwrap_err().to_string();
        assert!(error.contains("master, line 4: ") && error.contains(problem), "{rule}: {error}");
    }
}

#[test]
fn a_stored_principal_keeps_its_limits() {
    let limits = vec![perms("[{'web*': [{a.b: {args: [1]}}]}, '@jobs']")];
    let principal = Principal { limits, ..user("ann", &["ops"]) };
    assert_eq!(codec::decode::<Principal>(&codec::encode(&principal)).unwrap(), principal);
}

#[test]
fn a_tokens_perms_are_bounded_and_reveal_no_pillar() {
    let large = Perms::parse(&json!([r"a.\w{10}", r"b.\w{10}", r"c.\w{10}", r"d.\w{10}"]));
    assert!(large.unwrap_err().to_string().contains("limit of 2 MiB"));
    let check =
        |own: &str, given: &str| perms(given).check_for(&rights(own), &Nodegroups::default());
    let by_pillar = "[{'I@password:a*': [test.ping]}, {db: [test.ping]}]";
    assert!(check("[{'web*': ['.*']}]", by_pillar).is_ok());
    assert!(check("[{'web*': ['.*']}, test.ping]", by_pillar).is_err());
    assert!(check("[test.ping]", "[{'G@os:a*': [test.ping]}]").is_ok());
    assert!(check("[test.ping]", "[{'a ) or ( b': [test.ping]}]").is_err());
}
