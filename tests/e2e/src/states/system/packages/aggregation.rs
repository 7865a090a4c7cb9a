//! `aggregate` and `state_aggregate`.

use brine_harness::{Sandbox, StateRun};
use serde_json::json;

use super::{change, publish, with_source};

#[test]
fn aggregated_states_share_one_run_of_apt_and_keep_their_own_results() {
    let Some(host) = with_source(Sandbox::new()) else { return };
    let names = ["one", "two", "three", "guarded", "blocked", "late", "spare"];
    let packages = names.map(|name| format!("{name} 1.0 all"));
    publish(&host, &packages.each_ref().map(String::as_str));
    host.write("/etc/apt/apt.conf.d/count", r#"DPkg::Pre-Invoke {"echo run >> /tmp/runs";};"#);
    let apply = |sls: &str, summary: &str| {
        host.write("/tmp/salt/case.sls", sls);
        host.write("/tmp/runs", "");
        let outcome = host.call(&["state.apply", "case"]);
        let applied = StateRun::new(&outcome.json()["local"], outcome).assert_summary(summary);
        (applied, host.sh("wc -l < /tmp/runs"))
    };

    let sls = "
one: {pkg.installed: [aggregate: true]}
guarded: {pkg.installed: [aggregate: true, onlyif: 'false']}
cause: test.fail_without_changes
blocked: {pkg.installed: [aggregate: true, require: [cause]]}
rest: {pkg.installed: [aggregate: true, pkgs: [two, three: '1.0']]}
follower: {test.succeed_with_changes: [onchanges: [rest]]}";
    let summary =
        "one:changed guarded:ok cause:failed blocked:failed rest:changed follower:changed";
    let (applied, runs) = apply(sls, summary);
    assert_eq!((&applied.result("one")["changes"], &*runs), (&change("one", "", "1.0"), "1"));
    let both = json!({"two": {"old": "", "new": "1.0"}, "three": {"old": "", "new": "1.0"}});
    assert_eq!(applied.result("rest")["changes"], both);
    host.sh("! dpkg -s guarded && ! dpkg -s blocked");
    apply(sls, "one:ok guarded:ok cause:failed blocked:failed rest:ok follower:ok");

    // A package that does not exist fails only its own state, and a removal is not overtaken.
    host.sh("echo 'state_aggregate: [pkg]' >> /tmp/brine/minion");
    apply("late: pkg.installed\nno-such: pkg.installed", "late:changed no-such:failed");
    let sls = "
spare: pkg.installed
gone: {pkg.purged: [names: [one, two]]}
back: {pkg.installed: [name: one]}";
    let (_, runs) = apply(sls, "spare:changed gone:changed gone:changed back:changed");
    assert_eq!(runs, "3");
    host.sh("dpkg -s one && ! dpkg -s two");
}
