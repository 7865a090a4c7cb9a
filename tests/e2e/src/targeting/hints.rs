//! Hints for target terms that match nothing by mistake.

use brine_harness::{Fleet, Master};
use serde_json::json;

use super::minion;

fn mistaken_terms_are_explained(fleet: &Fleet, masters: &[Master]) {
    let vms = json!([
        {"id": "a", "Site": "oslo", "mem": 32, "owner": {"team": "ops"}, "op": ">5"},
        {"id": "b", "Site": "lima", "mac": "aa:bb", "ports": [{"name": "eth0"}], "gone": 1},
    ]);
    let grains = json!({"grains": {"rack": "r1"}});
    let _edge =
        minion(fleet, &masters[0], "edge", json!({"vm": vms, "disk": [{"id": "d"}]}), grains);
    fleet.write("edge-vm.jsonl", vms.to_string().replace("gone", "kept"));
    for master in masters {
        master.answer(&["resource.refresh", "edge"]);
        master.wait_for_count(json!({"disk": 1, "vm": 2}));
    }

    for master in masters {
        let warnings = |target| master.brine(&["--preview-target", "-C", target]).ok().stderr;
        for (target, hint) in [
            (
                "G@site:oslo",
                "G@site:oslo matches nothing: no record has the key `site`; did you mean `Site`?",
            ),
            ("G@mem:>16", "G@mem:>16 matches nothing: it looks like a comparison"),
            ("P@mem:<=64", "it looks like a comparison"),
            ("T@vm and not G@mem:!=8", "it looks like a comparison"),
            (
                "T@vm and not G@stie:oslo",
                "no record of type vm has the key `stie`; did you mean `Site`?",
            ),
            ("a or G@owner:taem:ops", "`owner:taem`; did you mean `owner:team`?"),
            ("G@owner:taem", "did you mean `owner:team`?"),
            ("G@ports:nmae:eth0", "did you mean `ports:name`?"),
            ("T@disk and G@rack:r1", "no record of type disk has the key `rack`\n"),
            ("T@vm and S@10.0.0.0/8", "has the key `ipv4`"),
            ("G@gone:1", "has the key `gone`"),
        ] {
            let said = warnings(target);
            assert!(said.contains(hint) && said.lines().count() == 1, "{target}: {said}");
        }
        for target in [
            "G@Site:oslo",
            "G@Site:rome",
            "not G@op:>5",
            "G@mac:aa:cc",
            "G@*:rome",
            "G@ports:0:name:x",
            "d and G@rack:r1",
        ] {
            assert_eq!(warnings(target), "", "{target}");
        }

        let hint = "did you mean `Site`?";
        master.brine(&["-G", "site:oslo", "test.ping"]).fails(1, hint);
        master.brine(&["-G", "site:oslo", "--explain"]).fails(0, hint);
        master.run(&["resource.list", "tgt=G@site:oslo"]).fails(0, hint);
        master.run(&["resource.count", "tgt=G@site:oslo", "by=mem"]).fails(0, hint);
        assert_eq!(
            master.run(&["--out=json", "resource.count", "tgt=G@site:oslo"]).fails(0, hint).json(),
            json!({})
        );
    }
}

#[test]
fn a_term_that_looks_like_a_comparison_or_has_an_unknown_key_says_so() {
    let fleet = Fleet::new();
    mistaken_terms_are_explained(&fleet, &[fleet.master("m1", json!({}))]);
}

#[test]
fn a_member_of_a_ring_finds_the_nearest_key_in_other_members_shards() {
    let fleet = Fleet::new();
    let ring =
        json!({"cluster_cache_routing": {"resource_grains": "ring"}, "cluster_ring_replicas": 1});
    mistaken_terms_are_explained(&fleet, &fleet.cluster::<3>(ring));
}
