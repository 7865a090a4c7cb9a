//! Properties of random lists of rules, and a fuzz test of the parser.

use brine_fuzz::Mutator;
use brine_matchers::{Entity, Nodegroups};
use brine_runtime::yaml;
use brine_wire::ResourceType;
use fastrand::Rng;

use crate::tests::{call, perms};
use crate::{Hosts, Need, Perms, Rights};

const RULES: &[&str] = &[
    "'.*'",
    "'test.*'",
    "cmd.run",
    "{'web*': ['.*']}",
    "{'not web1': ['(test|pkg).*']}",
    "{'L@web1,db': [{cmd.run: {args: [id]}}, {pkg.install: [{kwargs: {name: 'a.*'}}]}]}",
    "{'I@role:db': ['.*']}",
    "'@runner'",
    "'@wheel'",
    "'@jobs'",
    "{'@key': [accept]}",
    "{'@runner': ['cluster.*']}",
];

const CALLS: &[&str] = &[
    "test.ping",
    "cmd.run id",
    "cmd.run id runas=x",
    "pkg.install name=ab",
    "jobs.active",
    "key.accept",
    "cluster.add",
];

const HOSTS: [&str; 3] = ["web1", "web2", "db"];

fn selects(hosts: &Hosts, id: &str) -> bool {
    let (rtype, minion) = (ResourceType::minion(), id.parse().unwrap());
    let entity = Entity::new(id, &rtype, &minion, None);
    hosts.target(&Nodegroups::default()).matches(&entity) == Ok(Some(true))
}

/// The answer to each of a fixed list of questions.
fn answers(rights: &Rights) -> Vec<bool> {
    let mut answers = Vec::new();
    for call in CALLS.iter().map(|line| call(line)) {
        answers.extend(HOSTS.map(|id| selects(&rights.hosts_for(&call), id)));
        for need in [Need::Granted, Need::Named] {
            answers.extend([rights.runner(&call, need).is_ok(), rights.wheel(&call, need).is_ok()]);
        }
    }
    answers
}

fn random_perms(random: &mut Rng) -> Perms {
    let chosen = Vec::from_iter(RULES.iter().copied().filter(|_| random.u8(..3) == 0));
    perms(&format!("[{}]", chosen.join(", ")))
}

#[test]
fn rules_add_up_and_a_token_has_what_both_it_and_its_creator_have() {
    for seed in 0..200 {
        let random = &mut Rng::with_seed(seed);
        let (a, b) = (random_perms(random), random_perms(random));
        let of = |lists: &[&Perms]| Rights::full().within(lists.iter().copied().cloned().collect());
        let (union, token) = (of(&[&a, &b]), of(&[&a]).within(vec![b.clone()]));
        let alone = Vec::from_iter(answers(&of(&[&a])).into_iter().zip(answers(&of(&[&b]))));
        let both = Vec::from_iter(alone.iter().map(|&(a, b)| a && b));
        let either = Vec::from_iter(alone.iter().map(|&(a, b)| a || b || union.is_full()));
        assert_eq!(answers(&token), both, "seed {seed}");
        assert_eq!(answers(&union), either, "seed {seed}");
        for (line, id) in CALLS.iter().flat_map(|line| HOSTS.map(|id| (line, id))) {
            let may_run = selects(&token.hosts_for(&call(line)), id);
            assert!(!may_run || selects(&token.reach(), id), "seed {seed}");
        }
    }
}

#[test]
fn a_list_is_refused_or_decides_the_same_once_it_is_stored() {
    let corpus = RULES.iter().map(|rule| format!("[{rule}]"));
    let words = r"[ ] { } : , ' . .* * ( ) | (?! (?i) (?x) # \ \. ^ $ [^ @ args kwargs null é";
    Mutator::new(corpus, words).run_on_text(2000, |text, _| {
        let Some(parsed) = yaml::load(text).ok().and_then(|it| Perms::parse(&it).ok()) else {
            return;
        };
        let stored = Perms::parse(&parsed.to_value()).unwrap();
        let [parsed, stored] = [parsed, stored].map(|it| Rights::full().within(vec![it]));
        assert_eq!(answers(&parsed), answers(&stored));
    });
}
