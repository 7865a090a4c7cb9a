//! Checks the index against the per-record matcher, on random fleets, histories and targets.

use super::fixture::Fixture;
use std::collections::{BTreeMap, BTreeSet};

use brine_index::fixture::{Records, compound, scope};
use brine_matchers::Entity;
use brine_wire::value::{Map, Value, json};
use brine_wire::{MinionId, Scope};
use fastrand::Rng;

const MINIONS: [&str; 4] = ["m0", "m1", "m2", "r1"];
const KEYS: [&str; 10] = ["a", "a", "b", "b", "c", "A", "0", "a:b", "*", "resource_id"];
const STEPS: [&str; 12] = ["a", "a", "a", "b", "b", "c", "A", "0", "-1", "*", "*", "a:b"];

#[rustfmt::skip]
const GLOBS: [&str; 22] = [
    "x", "x", "X*", "xy", "*y*", "*y", "?", "*", "", "1", "1.0", "true", "none", "é", "a", "b", "x:y",
    "{*", "[[]*", "*'x'*", "{}", "r1*",
];
const REGEXES: [&str; 9] = ["x", "x$", "(?!x)", r"\d", ".*y", "a|b", r"\[", "", "xy?$"];

#[rustfmt::skip]
const OTHER_TERMS: [&str; 22] = [
    "*", "r1", "r1*", "*1*", "[rR]?", "m0", "L@r2,R3,m1,r1,", "E@r[12]", "E@.*5$", "T@vm", "T@disk",
    "T@minion", "T@vm:r1", "M@m0", "M@m[12]", "S@10.0.0.0/8", "S@10.1.0.1", "G@resource_id:r1*",
    "G@resource_id:r3", "G@id:m?", r"P@resource_id:r\d$", "G@*:r2",
];

/// A selected entity: its id, its type and its minion.
type Claim = (String, String, MinionId);

#[test]
fn the_index_agrees_with_the_per_record_matcher() {
    let (mut targets, mut partial, mut conflicted) = (0, 0, 0);
    for seed in 0..3 {
        let mut world =
            World { random: Rng::with_seed(seed), fixture: Fixture::new(), model: BTreeMap::new() };
        world.fixture.accepted = MINIONS.iter().map(|id| id.parse().unwrap()).collect();
        for step in 0..40 {
            world.change();
            let everything = world.fixture.resolve("*").len();
            for _ in 0..if step < 8 { 0 } else { 12 } {
                let text = target(&mut world.random, 2);
                world.compare(&text, &format!("seed {seed}, step {step}: {text}"));
                let resolved = world.fixture.resolve(&text);
                targets += 1;
                partial += usize::from((1..everything).contains(&resolved.len()));
                conflicted += usize::from(resolved.conflicts().next().is_some());
            }
        }
    }
    assert!(partial * 2 > targets, "only {partial} of {targets} selected some but not all");
    assert!(conflicted * 10 > targets, "only {conflicted} of {targets} met a conflict");
}

struct World {
    random: Rng,
    fixture: Fixture,
    model: BTreeMap<Scope, Records>,
}

impl World {
    fn change(&mut self) {
        let random = &mut self.random;
        let scope = scope(pick(random, &MINIONS), pick(random, &["minion", "vm", "vm", "disk"]));
        let mut records = self.model.get(&scope).cloned().unwrap_or_default();
        if scope.rtype.is_minion() {
            records = vec![(scope.minion.to_string(), grains(random))];
        } else {
            let renewed = random.usize(..=records.len());
            records.truncate(renewed);
            for _ in 0..random.usize(..25) {
                let id = format!("{}{}", pick(random, &["r", "r", "R", "m"]), random.u8(..40));
                if records.iter().all(|(known, _)| *known != id) {
                    records.push((id, grains(random)));
                }
            }
        }
        match random.u8(..10) {
            0 => return assert_eq!(self.fixture.reopen(), []),
            1 => return self.fixture.finish_merges(),
            2 => return drop(self.fixture.stage(&scope, records)),
            3 => records.clear(),
            _ => {}
        }
        self.fixture.register(&scope, records.clone());
        self.model.insert(scope, records);
    }

    fn compare(&self, text: &str, case: &str) {
        let mut target = compound(text);
        target.reserve_minion_ids(&|id| MINIONS.contains(&id));
        let matches = |scope: &Scope, id: &str, grains: Option<&Map>| {
            target.matches(&Entity::new(id, &scope.rtype, &scope.minion, grains)).unwrap()
        };
        // For each name: the first minion whose claim matches, and how many claims could.
        let mut names = BTreeMap::<_, (Option<MinionId>, usize)>::new();
        let mut undecided = Vec::new();
        for (scope, records) in &self.model {
            for (id, grains) in records {
                let mut grains = grains.as_object().unwrap().clone();
                grains.insert(scope.rtype.id_grain(), id.as_str().into());
                let (first, contenders) =
                    names.entry((id.clone(), scope.rtype.to_string())).or_default();
                *contenders += usize::from(matches(scope, id, None) != Some(false));
                if matches(scope, id, Some(&grains)).unwrap() {
                    first.get_or_insert(scope.minion.clone());
                }
            }
        }
        for minion_scope in MINIONS.map(|id| scope(id, "minion")) {
            if self.model.get(&minion_scope).is_none_or(Vec::is_empty) {
                let (id, answer) = (
                    minion_scope.minion.to_string(),
                    matches(&minion_scope, minion_scope.minion.as_str(), None),
                );
                undecided.extend(answer.is_none().then(|| minion_scope.minion.clone()));
                names.insert(
                    (id, "minion".into()),
                    ((answer == Some(true)).then_some(minion_scope.minion), 1),
                );
            }
        }
        let expected = names.into_iter().filter_map(|((id, rtype), (first, contenders))| {
            Some(((id, rtype, first?), contenders > 1))
        });
        let expected: Vec<(Claim, bool)> = expected.collect();

        let resolved = self.fixture.resolve(text);
        let claim =
            |scope: &Scope, id: &str| (id.into(), scope.rtype.to_string(), scope.minion.clone());
        let mut found = Vec::from_iter(
            resolved.entities().iter().map(|m| (claim(m.scope, &m.id), m.in_conflict)),
        );
        assert!(found.is_sorted_by_key(|((id, ..), _): &(Claim, _)| id.clone()), "{case}");
        found.sort();
        assert_eq!(found, expected, "{case}");
        assert_eq!(
            (resolved.len(), resolved.undecided()),
            (found.len() as u64, &*undecided),
            "{case}"
        );

        let mut read = Vec::new();
        let visited = resolved.for_each_record(|scope, record| {
            read.push(claim(scope, record.id));
            Ok(())
        });
        read.sort();
        assert!(visited.is_ok() && read.iter().eq(found.iter().map(|(claim, _)| claim)), "{case}");
        for path in ["a", "a:a", "b:b:a", "resource_id"] {
            let counts = resolved.count_by_grain(path).unwrap();
            assert_eq!(counts, resolved.count_records_by_grain(path).unwrap(), "{case}: {path}");
        }
        let sendable = resolved.entities().into_iter().filter(|m| !m.in_conflict).map(|m| m.scope);
        assert_eq!(resolved.scopes(), BTreeSet::from_iter(sendable), "{case}");
    }
}

fn pick<'a>(random: &mut Rng, choices: &[&'a str]) -> &'a str {
    choices[random.usize(..choices.len())]
}

fn grains(random: &mut Rng) -> Value {
    let mut grains = map(random, 5, 3);
    grains["ipv4"] = [json!(["10.1.0.1", "x"]), json!("10.2.0.1"), json!([["10.1.0.1"]])]
        [random.usize(..3)]
    .take();
    grains
}

fn map(random: &mut Rng, keys: usize, levels: u8) -> Value {
    Value::Object((0..keys).map(|_| (pick(random, &KEYS), value(random, levels))).collect())
}

/// A member of a list of tags, or something that resembles one.
fn pair(random: &mut Rng, levels: u8) -> Value {
    let fields =
        [("Key", "Value"), ("Key", "Value"), ("name", "value"), ("Key", "value"), ("a", "b")];
    let (key, value_field) = fields[random.usize(..fields.len())];
    let name = if random.u8(..8) == 0 { json!(0) } else { pick(random, &KEYS).into() };
    Value::Object([(key, name), (value_field, value(random, levels))].into_iter().collect())
}

fn value(random: &mut Rng, levels: u8) -> Value {
    let len = random.usize(..4);
    match random.u8(..if levels == 0 { 4 } else { 8 }) {
        0..3 => pick(random, &["x", "x", "X", "xy", "y", "", "É", "x:y", "a", "x\n"]).into(),
        3 => [json!(1), json!(1.0), json!(true), json!(null)][len].take(),
        4 => (0..len).map(|_| pair(random, levels - 1)).collect(),
        5 => (0..len).map(|_| value(random, levels - 1)).collect(),
        _ => map(random, len, levels - 1),
    }
}

fn target(random: &mut Rng, levels: u8) -> String {
    let mut inner = || target(&mut random.fork(), levels.saturating_sub(1));
    if levels > 0 {
        let forms =
            [format!("( {} and {} )", inner(), inner()), format!("( {} or {} )", inner(), inner())];
        let negation = format!("( not {} )", inner());
        if let Some(form) = forms.iter().chain([&negation]).nth(random.usize(..5)) {
            return form.clone();
        }
    }
    if random.u8(..4) == 0 {
        return pick(random, &OTHER_TERMS).into();
    }
    let delimiter = pick(random, &[":", ":", ";"]);
    let (letter, patterns) =
        if random.u8(..4) == 0 { ('P', &REGEXES[..]) } else { ('G', &GLOBS[..]) };
    let steps = [1, 1, 2, 2, 3][random.usize(..5)];
    let mut words = Vec::from_iter((0..steps).map(|_| pick(random, &STEPS)));
    words.push(pick(random, patterns));
    format!("{letter}{delimiter}@{}", words.join(delimiter))
}
