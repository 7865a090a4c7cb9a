//! The variables of a crontab, and `cron.file`.

use brine_harness::{Sandbox, require};
use serde_json::json;

use super::Host;

#[test]
fn variables_go_before_the_managed_jobs_and_a_file_replaces_everything() {
    let Some(host) = Host::on(Sandbox::new()) else { return };
    require!(!host.sh("command -v crontab || true").is_empty(), "cron");
    host.sh("echo MAILTO=by-hand | crontab -");
    host.answer(&["cron.set_job", "root", "1", "2", "*", "*", "*", "job"]);
    for (state, name, lines) in [
        ("env_present value: ops", "MAILTO", "MAILTO=by-hand|MAILTO=ops|1 2 * * * job|"),
        ("env_present value: 5", "N", "MAILTO=by-hand|MAILTO=ops|N=5|1 2 * * * job|"),
        ("env_present value: ''", "MAILTO", r#"MAILTO=by-hand|MAILTO=""|N=5|1 2 * * * job|"#),
        ("env_absent user: root", "MAILTO", "MAILTO=by-hand|N=5|1 2 * * * job|"),
    ] {
        let proof = format!(r#"[ "$(crontab -l | grep -v '^#' | tr '\n' '|')" = '{lines}' ]"#);
        host.assert_converges(
            &format!("cron.{state}, name: {name}"),
            json!({"root": name}),
            &proof,
        );
    }
    host.assert_answers(&[
        ("cron.get_entry root cmd=job", json!({"hour": "2"})),
        ("cron.rm_job root job 1 3", json!("absent")),
        ("cron.rm_job root job 1 2", json!("removed")),
        ("cron.get_entry root cmd=job", json!(false)),
    ]);

    host.write("/tmp/salt/tab", "\u{feff}{{ minute }} * * * * {{ user }}-job\r\n@daily last");
    host.write("/tmp/salt/bad", "61 * * * * job\n");
    let state = "cron.file name: 'salt://tab', template: jinja, minute: 9";
    let diff = &host.apply(state, true)["changes"]["diff"];
    assert!(diff.as_str().unwrap().contains("+9 * * * * root-job\n+@daily last\n"), "{diff}");
    host.assert_converges(state, json!({"diff": diff}), "! crontab -l | grep MAILTO");
    host.assert_unchanged("cron.file name: 'salt://bad', replace: false");
    host.assert_fails("cron.file name: 'salt://bad'", "bad minute");
    host.assert_all_fail(&[
        ("cron.file name: 'salt://absent'", "no source file"),
        (r#"cron.env_present name: A, value: "a\n* * * * * b""#, "one line"),
        ("cron.env_present name: '* * * * * b', value: a", "not the name of a variable"),
    ]);
    host.assert_unchanged(state);
}
