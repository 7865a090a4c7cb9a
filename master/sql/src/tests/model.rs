//! Generated queries give what SQLite gives on plain, typed tables of the same rows.

use brine_wire::value::{Value, json};
use fastrand::Rng;
use rusqlite::{Connection, params_from_iter};

use super::Inventory;
use crate::datum::Datum;

const WORDS: [&str; 9] = ["web", "Web", "web1", "db", "DB-2", "", "é", "a b", "wé"];
/// Numbers as text, in which `1.10` is not `1.1`.
const CODES: [&str; 5] = ["1.10", "1.1", "01", "1", "x"];

/// The same rows in SQLite, and in two indexes that are laid out differently.
fn build(random: &mut Rng) -> (Connection, [Inventory; 2]) {
    crate::engine::memory::install().unwrap();
    let plain = Connection::open_in_memory().unwrap();
    let columns =
        "id TEXT, minion TEXT, cpu INT, mem INT, disk INT, role TEXT, code TEXT, tags TEXT";
    let mut scopes = Vec::new();
    for (table, rows) in [("vm", 30), ("host", 4)] {
        plain.execute_batch(&format!("CREATE TABLE {table}({columns})")).unwrap();
        for minion in ["m1", "m2", "m3"] {
            let records = Value::from_iter((0..rows).map(|n| {
                let id = format!("{}{}", ["v", "V", "w"][n % 3], n * 7 + random.usize(..2));
                let [cpu, mem, disk] = [4, 40, 200].map(|most| random.i64(-1..most));
                let (role, code) = (pick(random, &WORDS), pick(random, &CODES));
                let mut typed = json!({"cpu": cpu, "mem": mem, "disk": disk, "role": role, "code": code, "tags": {"env": code}});
                let mut grains = typed.clone();
                grains["tags"] = json!([{"Key": "env", "Value": code}]);
                for key in ["cpu", "mem", "disk", "role"] {
                    if n > 0 && random.u8(..8) == 0 {
                        typed[key] = Value::Null;
                        grains.as_object_mut().unwrap().remove(key);
                        if key == "disk" {
                            grains[key] = pick(random, &["n/a", "1,5", "16 GB", ""]).into();
                        }
                    } else if key != "role" && minion != "m3" {
                        grains[key] = typed[key].to_string().into();
                    }
                }
                let cells = typed.as_object().unwrap().values().map(|it| (!it.is_null()).then(|| cell(it)));
                let row = [Some(id.clone()), Some(minion.into())].into_iter().chain(cells);
                plain.execute(&format!("INSERT INTO {table} VALUES (?,?,?,?,?,?,?,?)"), params_from_iter(row)).unwrap();
                (id, grains)
            }));
            scopes.push((minion, table, records));
        }
    }
    let register = |inventory: Inventory, (minion, table, records): &(&str, &str, Value)| {
        inventory.with(minion, table, records.clone())
    };
    let replaced = Inventory::default().with("m2", "vm", json!({"old": {"mem": 1, "role": "web"}}));
    let mut merged = scopes.iter().rev().fold(replaced, register);
    merged.0.finish_merges();
    (plain, [scopes.iter().fold(Inventory::default(), register), merged])
}

fn pick<'a>(random: &mut Rng, items: &[&'a str]) -> &'a str {
    items[random.usize(..items.len())]
}

/// `disk` has cells that are no numbers. They are NULL to everything but `=`, so it is never in one.
fn condition(random: &mut Rng, tables: &[&str], depth: u8) -> String {
    let (t, u) = (pick(random, tables), pick(random, tables));
    let (number, any_number) =
        (pick(random, &["cpu", "mem"]), pick(random, &["cpu", "mem", "disk"]));
    let (order, equal) =
        (pick(random, &["<", "<=", ">", ">="]), pick(random, &["=", "<>", "IS", "IS NOT"]));
    let (text, code) = (pick(random, &["role", "id", "minion"]), pick(random, &CODES));
    let [word, other] = [(); 2]
        .map(|()| pick(random, &[&WORDS[..], &["v0", "V7", "w14", "m2", "v", "w"]].concat()));
    let (n, m, not) = (random.i64(-1..20), random.i64(0..60), pick(random, &["", "NOT"]));
    match random.u8(..if depth == 0 { 17 } else { 25 }) {
        0 => format!("{t}.{any_number} {order} {n}"),
        1 => format!("{n}.5 {order} {t}.{any_number}"),
        2 => format!("{t}.{number} {equal} {}", pick(random, &["1", "'1'", "2.0", "-1", "NULL"])),
        3 => format!("{t}.{any_number} {not} BETWEEN {n} AND {m}"),
        4 => format!("{t}.{number} {not} IN ({n}, 2{})", pick(random, &["", ", '3'", ", NULL"])),
        5 => format!("{t}.{text} {} '{word}'", pick(random, &[order, equal])),
        6 => format!("{t}.{text} {not} IN ('{word}', '{other}')"),
        7 => format!("{t}.{text} {not} BETWEEN '{word}' AND '{other}'"),
        8 => format!("{t}.{text} {not} LIKE '{word}{}'", pick(random, &["%", "_", ""])),
        9 => format!("{t}.{text} {not} GLOB '{word}*'"),
        10 => format!("{t}.{} {equal} '{code}'", pick(random, &["code", "tags ->> 'env'"])),
        11 => format!("{t}.{number} {order} {u}.{any_number}"),
        12 => format!("{t}.{any_number} * 2 + {u}.cpu {order} {m}"),
        13 => format!("{t}.{text} = '{word}' COLLATE nocase"),
        14 => format!("{t}.{any_number} {order} '{n}'"),
        15 => format!("({t}.cpu, {u}.mem) {} (1, {n})", pick(random, &[order, equal])),
        16 => format!("{not} {t}.{number}"),
        17 | 18 => format!(
            "{} AND {}",
            condition(random, tables, depth - 1),
            condition(random, tables, depth - 1)
        ),
        19 => format!(
            "({} OR {})",
            condition(random, tables, depth - 1),
            condition(random, tables, depth - 1)
        ),
        20 => format!("NOT ({})", condition(random, tables, depth - 1)),
        21 => format!(
            "CASE WHEN {} THEN {t}.mem ELSE {n} END {order} 9",
            condition(random, tables, depth - 1)
        ),
        22 => format!(
            "{t}.{number} {not} IN (SELECT cpu FROM host s WHERE {})",
            condition(random, &["s"], 0)
        ),
        23 => format!(
            "{t}.mem {order} (SELECT max(mem) FROM host s WHERE {})",
            condition(random, &["s"], 0)
        ),
        _ => format!(
            "{not} EXISTS (SELECT 1 FROM host x WHERE x.{text} = {t}.{text} AND {})",
            condition(random, &["x", t], 0)
        ),
    }
}

/// Returns a statement, and whether it fixes the order of its rows.
fn statement(random: &mut Rng) -> (String, bool) {
    let mut table = |name: &str| match random.u8(..6) {
        0 => format!("(SELECT * FROM {name} s WHERE {})", condition(random, &["s"], 1)),
        _ => name.to_owned(),
    };
    let (mut from, other, mut tables) = (format!("{} a", table("vm")), table("host"), vec!["a"]);
    if random.bool() {
        tables.push("b");
        let (kind, key) = (
            pick(random, &["", "", "LEFT", "RIGHT", "FULL"]),
            pick(random, &["id", "cpu", "role", "minion", "code"]),
        );
        from += &match random.u8(..3) {
            0 => format!(" {kind} JOIN {other} b USING ({key}, mem)")
                .replace(", mem", pick(random, &["", ", mem"])),
            _ => format!(
                " {kind} JOIN {other} b ON b.{key} = a.{key} AND {}",
                condition(random, &tables, 0)
            ),
        };
    }
    let rest = format!("FROM {from} WHERE {}", condition(random, &tables, 2));
    let t = pick(random, &tables);
    let [key, second] = [(); 2].map(|()| pick(random, &["cpu", "mem", "role", "minion"]));
    let (down, totals) = (
        pick(random, &["", "DESC", "NULLS LAST"]),
        format!("count(*), sum({t}.disk), avg(a.mem), max(a.mem), min({t}.role)"),
    );
    match random.u8(..7) {
        0 => (format!("SELECT a.id, {t}.code, {t}.mem {rest}"), false),
        1 => (format!("SELECT {t}.{key}, a.id {rest} ORDER BY 1 {down}, a.id LIMIT 9"), true),
        2 => (format!("SELECT {totals} {rest}"), true),
        3 => (format!("SELECT {t}.{key}, {totals} {rest} GROUP BY 1 ORDER BY 1 {down}"), true),
        4 => (
            format!(
                "SELECT a.{second}, {totals} {rest} GROUP BY a.{second}, {t}.{key} HAVING max(a.cpu) > 0"
            ),
            false,
        ),
        5 => (format!("SELECT DISTINCT {t}.{key} {rest}"), false),
        _ => (
            format!(
                "SELECT a.id, rank() OVER (PARTITION BY a.{second} ORDER BY {t}.{key} {down}) {rest}"
            ),
            false,
        ),
    }
}

/// The number 8 and the cell `'8'` are the same here.
fn cell(value: &Value) -> String {
    value.as_str().map_or_else(|| value.to_string(), String::from)
}

#[test]
fn generated_queries_agree_with_plain_tables() {
    let setting = |name| std::env::var(name).ok().map(|it| it.parse::<u64>().unwrap());
    let mut random = Rng::with_seed(setting("FUZZ_SEED").unwrap_or(0));
    let (plain, [inventory, merged]) = build(&mut random);
    let (rounds, mut with_rows) = (setting("FUZZ_ROUNDS").unwrap_or(600), 0);
    for _ in 0..rounds {
        let (sql, is_ordered) = statement(&mut random);
        let mut prepared = plain.prepare(&sql).unwrap();
        let width = prepared.column_count();
        let rows = prepared.query_map([], |row| {
            (0..width).map(|at| Ok(cell(&Datum::from(row.get_ref(at)?).into_value()))).collect()
        });
        let mut expected: Vec<Vec<String>> = rows.unwrap().map(Result::unwrap).collect();
        let answer = inventory.answer(&sql);
        let mut found =
            Vec::from_iter(answer.rows.iter().map(|row| Vec::from_iter(row.iter().map(cell))));
        if !is_ordered {
            expected.sort();
            found.sort();
        }
        assert_eq!(found, expected, "{sql}");
        assert_eq!(merged.answer(&sql), answer, "another layout changes the answer: {sql}");
        with_rows += u64::from(found.len() > 1);
    }
    assert!(with_rows > rounds / 3);
}
