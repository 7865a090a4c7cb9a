//! A fleet of the last release is upgraded one daemon at a time, and works at every step.

use super::*;

#[test]
fn a_cluster_of_mixed_releases_works_throughout_a_rolling_upgrade() {
    let fleet = Fleet::new();
    let Some(mut masters) = fleet.previous_cluster::<3>(json!({})) else { return };
    let mut web = fleet.prepare_minion("web", &masters.each_ref(), vms(&fleet, 10));
    web.use_previous_release(true);
    web.start();
    masters[0].wait_for_count(json!({"vm": 10}));
    let (mut jobs, mut newcomers) = (Vec::new(), Vec::new());

    for step in 0..4 {
        let daemon: &mut Daemon = masters.get_mut(step).map_or(&mut *web, |it| &mut **it);
        daemon.stop();
        daemon.use_previous_release(false);
        daemon.start();
        wait_until_formed(&masters.each_ref());

        newcomers.push(fleet.minion(&format!("new{step}"), &[&masters[2]], json!({})));
        masters[step % 3].answer(&["plan.set", "app", &format!("units={}", step + 1), "tgt=*"]);
        web.answer(&["--timeout=60", "event.send", "app/x", &format!("n={step}")]);
        web.answer(&["mine.send", "step", "mine_function=test.echo", &format!("text=s{step}")]);
        vms(&fleet, 20 + step);
        wait_until("a refresh", || masters[1].run(&["resource.refresh", "minion=web"]).code == 0);
        for master in &masters {
            let ping = ["--show-jid", "--out=json", "-b", "50%", "-C", "T@minion", "test.ping"];
            let ran =
                wait_for("all to answer", || Some(master.brine(&ping)).filter(|it| it.code == 0));
            jobs.push(ran.stderr.trim().strip_prefix("jid: ").unwrap().to_owned());
        }
        for master in &masters {
            master.wait_for_count(json!({"vm": 20 + step}));
            master.wait_for_answer(&["plan.show", "app"], |plan| plan["planned"] == step + 1);
            wait_until("the events", || {
                numbers(master, "app/x") == Vec::from_iter(0..=step as u64)
            });
            for jid in &jobs {
                assert_eq!(master.answer(&["jobs.lookup_jid", jid])["web"], true);
            }
        }
        let mine = newcomers[step].answer(&["mine.get", "web", "step"]);
        assert_eq!(mine, json!({"web": format!("s{step}")}));
    }
    for master in &masters {
        master.wait_for_answer(&["status"], |status| status["problems"] == json!([]));
    }
}
