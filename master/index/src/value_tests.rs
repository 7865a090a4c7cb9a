//! Checks the values by column against the records, on seeded random inventories.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::{Bound, RangeBounds};

use brine_wire::Scope;
use brine_wire::value::{Map, Value, json};
use fastrand::Rng;

use super::builder::Capacity;
use super::fixture::{Fixture, Records, compound, scope};
use super::*;

/// Each key gives its column a different layout.
const KEYS: [&str; 11] = [
    "few",
    "Few",
    "many",
    "unique",
    "uniform",
    "rare",
    "rare unique",
    "nested",
    "id",
    "resource_id",
    "absent",
];

/// The grains of each record, by scope and id.
type Model = BTreeMap<(Scope, String), Map>;

fn grains(random: &mut Rng) -> Value {
    let mut map = Map::new();
    let scalars = json!(["x", "X", "", "ΑΣ", "ΑΣΑ", "1", 1, 1.0, -1, u64::MAX, true, null]);
    let scalar = |random: &mut Rng| scalars[random.usize(..12)].clone();
    for key in KEYS {
        let (percent, value) = match key {
            "few" | "Few" | "id" | "resource_id" => (80, scalar(random)),
            "many" => (90, json!(random.u16(..600))),
            "unique" => (100, json!(format!("{:x}", random.u64(..) >> random.u8(..20)))),
            "uniform" => (100, json!(format!("{:016X}", random.u64(..)))),
            "rare" => (10, scalar(random)),
            "rare unique" => (5, json!(random.u64(..))),
            "nested" => (50, json!([{"Key": scalar(random), "Value": scalar(random)}, []])),
            _ => (0, Value::Null),
        };
        if random.u8(..100) < percent {
            map.insert(key, value);
        }
    }
    map.insert(format!("own{}", random.u16(..300)), json!({}));
    map.into()
}

fn text(value: Option<&Value>) -> Option<String> {
    value.map(Value::to_string)
}

fn check(snapshot: &Snapshot, selection: &Selection, model: &Model, random: &mut Rng) {
    let keys = KEYS.map(str::to_owned);
    let (mut rows, mut docs) = (snapshot.rows(&keys), Vec::from_iter(selection.docs()));
    assert!(selection.clone().into_docs().eq(selection.docs()));
    random.shuffle(&mut docs);
    let mut records = BTreeMap::new();
    for (number, doc) in docs.into_iter().enumerate() {
        let name = (snapshot.scope_of(doc).clone(), rows.id(doc).unwrap().to_owned());
        let grains = &model[&name];
        for (column, key) in KEYS.iter().enumerate() {
            let cell = rows.cell(doc, column).unwrap().map(Cell::value);
            assert_eq!(text(cell.as_ref()), text(grains.get(key)), "{name:?} {key}");
        }
        if number < 20 {
            assert_eq!(rows.record(doc).unwrap().grains(&name.0.rtype), *grains);
        }
        records.insert(doc, (name.1, grains));
    }
    let matching = |test: &dyn Fn(&str, &Map) -> bool| {
        Vec::from_iter(records.iter().filter(|(_, (id, it))| test(id, it)).map(|(doc, _)| *doc))
    };
    let listed = |found: Result<Selection, IndexError>| Vec::from_iter(found.unwrap().docs());

    let all_keys = records.values().flat_map(|(_, it)| it.keys().map(|key| key.to_string()));
    assert_eq!(snapshot.keys(selection).unwrap(), BTreeSet::from_iter(all_keys));
    for key in KEYS {
        let (mut expected, mut groups) = <(BTreeMap<_, Vec<_>>, BTreeMap<_, Vec<_>>)>::default();
        records
            .iter()
            .for_each(|(doc, it)| expected.entry(text(it.1.get(key))).or_default().push(*doc));
        let text_of = |cell: Option<Cell<'_>>| text(cell.map(Cell::value).as_ref());
        let mut group = |cell: Option<Cell<'_>>, docs: &[Doc]| {
            groups.entry(text_of(cell)).or_default().extend(docs);
            Ok(())
        };
        snapshot.group_values(selection, key, &mut group).unwrap();
        groups.values_mut().for_each(|docs| docs.sort());
        assert_eq!(groups, expected, "{key}");

        let mut counts = BTreeMap::<_, usize>::new();
        let mut count = |cell: Option<Cell<'_>>, count| {
            *counts.entry(text_of(cell)).or_default() += count as usize;
            Ok(())
        };
        snapshot.count_values(selection, key, &mut count).unwrap();
        assert!(counts.into_iter().eq(expected.iter().map(|(it, docs)| (it.clone(), docs.len()))));

        if let Some((wanted, docs)) = random.choice(&expected) {
            let found = snapshot.filter_values(selection, key, &mut |it| text_of(it) == *wanted);
            assert_eq!(listed(found), *docs, "{key}");
        }
        for (wanted, is_prefix) in [("X", false), ("ΑΣ", false), ("ΑΣ", true), ("r1", true)] {
            let found = snapshot.narrow_to_text(selection, key, wanted, is_prefix).unwrap();
            let test = |it: &str| if is_prefix { it.starts_with(wanted) } else { it == wanted };
            let needed = matching(&|_, it| it.get(key).and_then(Value::as_str).is_some_and(test));
            assert!(needed.into_iter().all(|doc| found.has(doc)), "{key} {wanted}");
        }
    }
    let bounds = |id| [Bound::Included(id), Bound::Excluded(id), Bound::Unbounded];
    for range in bounds("r15").into_iter().flat_map(|from| bounds("r3").map(|to| (from, to))) {
        let found = snapshot.ids_between(selection, range.0, range.1);
        assert_eq!(listed(found), matching(&|id, _| RangeBounds::<str>::contains(&range, id)));
    }
    let found = snapshot.ids_with_prefix(selection, "r2");
    assert_eq!(listed(found), matching(&|id, _| id.starts_with("r2")));
}

#[test]
fn the_columns_equal_the_chunks() {
    let small = Capacity { docs: 40, ..Capacity::DEFAULT };
    let overflowing = Capacity { heap_bytes: 10_000, ..Capacity::DEFAULT };
    for (seed, capacity, most) in
        [(1, small, 60), (2, Capacity::DEFAULT, 900), (3, overflowing, 90)]
    {
        let (mut random, mut fixture) =
            (Rng::with_seed(seed), Fixture::with_capacity(capacity, 200));
        let mut inventories = BTreeMap::<Scope, Records>::new();
        for step in 0..9 {
            let scope = scope(["a", "b"][random.usize(..2)], ["vm", "disk", "minion"][step % 3]);
            let records = inventories.entry(scope.clone()).or_default();
            records.truncate(random.usize(..=records.len()));
            let more = (records.len()..random.usize(most / 2..most)).map(|n| format!("r{n}"));
            records.extend(more.map(|id| (id, grains(&mut random))));
            if scope.rtype.is_minion() {
                *records = vec![(scope.minion.to_string(), grains(&mut random))];
            }
            fixture.register(&scope, records.clone());
            match random.u8(..4) {
                0 => assert_eq!(fixture.reopen(), []),
                1 => fixture.finish_merges(),
                _ => {}
            }

            let mut model = Model::new();
            for (scope, records) in &inventories {
                for (id, grains) in records {
                    let mut grains = grains.as_object().unwrap().clone();
                    grains.insert(scope.rtype.id_grain(), id.as_str().into());
                    model.insert((scope.clone(), id.clone()), grains);
                }
            }
            let (indexed, mut builder) =
                (fixture.snapshot(), ScratchBuilder::new(fixture.dir.path()));
            for chunk in indexed.chunks() {
                builder
                    .add(chunk.scope(), chunk.name().hash, chunk.read().unwrap().records())
                    .unwrap();
            }
            let scratch = builder.finish().unwrap();
            let target = compound(["*", "G@few:x", "G@nested:x:1", "T@vm and r*7"][step % 4]);
            let counts = [&*indexed, &scratch].map(|snapshot| {
                assert_eq!(snapshot.select_all().len(), model.len() as u64);
                let selection = snapshot.select(&target, &mut QueryCost::default()).unwrap();
                check(snapshot, &selection, &model, &mut random);
                selection.len()
            });
            assert_eq!(counts[0], counts[1]);
        }
    }
}

#[test]
fn a_column_with_more_values_than_two_bytes_can_number_reads_back() {
    let mut fixture = Fixture::with_capacity(Capacity::DEFAULT, 4000);
    let records = (0..70_000).map(|n| (format!("r{n}"), json!({"n": n % 66_000})));
    fixture.register(&scope("a", "vm"), records.collect());
    let snapshot = fixture.snapshot();
    let mut rows = snapshot.rows(&["n".into()]);
    let mut keep = |cell: Option<Cell<'_>>| cell.unwrap().value() == 65_999;
    let found = snapshot.filter_values(&snapshot.select_all(), "n", &mut keep).unwrap();
    assert_eq!(
        Vec::from_iter(found.docs().map(|doc| rows.id(doc).unwrap().to_owned())),
        ["r65999"]
    );
    let last = snapshot.select_all().docs().last().unwrap();
    assert_eq!(rows.cell(last, 0).unwrap().unwrap().value(), 3999);
}

#[test]
fn a_changed_byte_gives_the_right_values_or_an_error() {
    let mut fixture = Fixture::with_capacity(Capacity::DEFAULT, 1000);
    let record = |n| (format!("vm-{n}"), json!({"rack": n % 50, "serial": format!("S{}", n * 7)}));
    fixture.register(&scope("a", "vm"), (0..1000).map(record).collect());
    let snapshot = fixture.snapshot();
    let read = || {
        let (mut rows, mut bytes) = (snapshot.rows(&["rack".into(), "serial".into()]), Vec::new());
        for doc in snapshot.select_all().docs() {
            for column in 0..2 {
                bytes.extend(rows.cell(doc, column)?.unwrap().0);
            }
        }
        Ok::<Vec<u8>, IndexError>(bytes)
    };
    let (right, path) = (read().unwrap(), fixture.files().pop_first().unwrap());
    let (intact, mut errors) = (std::fs::read(&path).unwrap(), 0);
    for at in (0..intact.len()).step_by(1000) {
        let mut changed = intact.clone();
        changed[at] ^= 1;
        std::fs::write(&path, changed).unwrap();
        match read() {
            Ok(bytes) => assert_eq!(bytes, right),
            Err(error) => errors += usize::from(error.is_damaged()),
        }
    }
    assert!(errors >= 10, "{errors}");
}

#[test]
fn tags_select_the_same_in_the_index_as_in_the_per_record_matcher() {
    const WORDS: [&str; 8] = ["a", "a", "b", "A", "0", "Key", "Value", "*"];
    fn value(random: &mut Rng, levels: u8) -> Value {
        let word = |random: &mut Rng| WORDS[random.usize(..WORDS.len())];
        let pair =
            |random: &mut Rng| match (word(random), value(random, levels - 1), random.u8(..6)) {
                (key, value, 0) => json!({"name": key, "value": value, "a": "b"}),
                (key, value, 1) => json!({"Key": key, "value": value}),
                (_, value, 2) => json!({"Key": 0, "Value": value}),
                (key, value, _) => json!({"Key": key, "Value": value}),
            };
        match random.u8(..if levels == 0 { 1 } else { 5 }) {
            0 => word(random).into(),
            1 => json!({"a": value(random, levels - 1)}),
            _ => (0..random.usize(..4)).map(|_| pair(random)).collect(),
        }
    }
    let (mut random, mut fixture) = (Rng::with_seed(5), Fixture::default());
    let records = (0..80).map(|n| (format!("r{n}"), json!({"t": value(&mut random, 1 + n % 3)})));
    fixture.register(&scope("a", "vm"), records.collect());
    let (indexed, mut builder) = (fixture.snapshot(), ScratchBuilder::new(fixture.dir.path()));
    for chunk in indexed.chunks() {
        builder.add(chunk.scope(), chunk.name().hash, chunk.read().unwrap().records()).unwrap();
    }
    let (scratch, mut partial) = (builder.finish().unwrap(), 0);
    for _ in 0..400 {
        let delimiter = [":", ":", ";"][random.usize(..3)];
        let mut words = vec![["t", "t", "t", "*"][random.usize(..4)]];
        words.extend((0..random.usize(1..5)).map(|_| WORDS[random.usize(..WORDS.len())]));
        let text = format!("G{delimiter}@{}", words.join(delimiter));
        let [found, expected] = [&*indexed, &scratch].map(|snapshot| {
            let selection = snapshot.select(&compound(&text), &mut QueryCost::default()).unwrap();
            let mut rows = snapshot.rows(&[]);
            BTreeSet::from_iter(selection.docs().map(|doc| rows.id(doc).unwrap().to_owned()))
        });
        assert_eq!(found, expected, "{text}");
        partial += usize::from((1..80).contains(&found.len()));
    }
    assert!(partial > 150, "{partial}");
}
