//! The names of tables, columns and results.

use brine_wire::value::{Value, json};

use super::{Inventory, fleet};
use crate::{mentions, schema};

fn awkward() -> Inventory {
    let grains = json!({"id": "inner", "minion": "mine", "SRN": "upper", "Name": "A", "name": "b",
                        "os.version": 9, "cost centre": "x", "Größe": 1, "a:b": 2, "say \"hi\"": 3});
    let wide = Value::from_iter((0..2500).map(|n| (format!("k{n}"), n)));
    Inventory::default().with("m", "group", json!({"g": grains})).with(
        "m",
        "k8s.wide",
        json!({"w": wide}),
    )
}

#[test]
fn every_grain_and_type_has_a_name() {
    let inventory = awkward();
    inventory.check(&[
        (r#"SELECT ID, "grains:id", Minion, "grains:minion", srn, SRN FROM "group""#, "g|inner|m|mine|group:g|upper"),
        (r#"SELECT Name, name, "OS.version", [cost centre], GRÖßE, "a:b", "say ""hi""" FROM [GROUP]"#, "A|b|9|x|1|2|3"),
        (r#"SELECT k0, k2499, resource_id FROM "k8s.wide" WHERE k2100 > 5"#, "0|2499|w"),
        (r#"SELECT json_extract(grains, '$.k2499') FROM "k8s.wide""#, "2499"),
        ("\u{feff}-- saved on Windows\r\nSELECT count(*)\r\nFROM minion;\r\n", "0"),
    ]);
    let answer = inventory.answer(r#"SELECT name FROM "group""#);
    assert_eq!(answer.warnings, ["group has both `name` and `Name`, which are separate columns"]);
    inventory.check_refused(&[
        (r#"SELECT NAME FROM "group""#, "could be `Name` or `name`"),
        ("SELECT id FROM group", "double quotes"),
        ("SELECT id FROM k8s.wide", "double quotes"),
        (r#"SELECT cost FROM "group""#, "`cost centre`, in double quotes"),
        (r#"SELECT * FROM "k8s.wide""#, "the limit is 2000"),
    ]);
    let described = &schema(&inventory.tables()).unwrap()[0];
    let names = described.columns.iter().map(|it| &it.name).filter(|it| *it != "grains");
    assert!(names.eq(&inventory.answer(r#"SELECT * FROM "group""#).columns));
}

#[test]
fn a_mistyped_name_is_an_error_with_the_nearest() {
    fleet().check_refused(&[
        ("SELECT taem FROM vm", "no such column: taem; did you mean `team`?"),
        (r#"SELECT id FROM vm WHERE "taem" = 'web'"#, "did you mean `team`?"),
        ("SELECT id FROM vm ORDER BY `taem`", "did you mean `team`?"),
        (r#"SELECT id FROM vm WHERE team = "web""#, "single quotes"),
        ("SELECT m.stie FROM vm, minion m", "m.stie; did you mean `site`?"),
        ("SELECT owner.team FROM vm", r#"write "owner:team""#),
        ("SELECT x.id FROM vm", "no such table in FROM: x"),
        (r#"SELECT "owner:taem" FROM vm"#, "did you mean `owner:team`?"),
        (r#"SELECT "Tags:enw" FROM vm"#, "did you mean `Tags:env`?"),
        ("SELECT id FROM packages", "no such table: packages; did you mean `package`?"),
        ("SELECT id FROM vm, minion", "ambiguous column name: id"),
        ("SELECT id FROM vm ORDER BY fw COLLATE dep", "did you mean `deb`?"),
        ("SELECT summ(mem) FROM vm", "no such function: summ"),
        ("SELECT id FROM vm WHERE team REGEXP '('", "unclosed group"),
        ("SELECT 'a FROM vm", "a quote is not closed at line: 1"),
        (" -- nothing", "empty"),
    ]);
}

#[test]
fn results_have_the_names_that_were_written() {
    let sql =
        "WITH x(y) AS (SELECT 1) SELECT DISTINCT v.MEM, count( * ), max(mem, 1)+1, v.id, m.id,
               team AS \"The team\", 1 IS DISTINCT FROM 2, x.* FROM vm v, minion m, x";
    let names = [
        "MEM",
        "count( * )",
        "max(mem, 1)+1",
        "v.id",
        "m.id",
        "The team",
        "1 IS DISTINCT FROM 2",
        "y",
    ];
    assert_eq!(fleet().answer(sql).columns, names);
}

#[test]
fn the_schema_has_kinds_and_sizes_without_hidden_rows() {
    let mut tables = fleet().tables();
    tables.types.push("empty".parse().unwrap());
    tables.hidden =
        Some(tables.snapshot.of_scopes(|it| it.rtype.is_minion() && it.minion.as_str() == "m1"));
    let schema = schema(&tables).unwrap();
    let sizes = Vec::from_iter(schema.iter().map(|it| (&*it.name, it.rows)));
    assert_eq!(sizes, [("empty", 0), ("minion", 1), ("package", 4), ("vm", 8)]);
    let roles = schema[3].columns.iter().find(|it| it.name == "roles").unwrap();
    assert_eq!((roles.kinds.join(" "), roles.rows), ("text list".into(), 2));
}

#[test]
fn mentions_cover_what_a_statement_reads() {
    let sql = r#"SELECT minion, count(*), "Tags:env" FROM (VM JOIN a ON f(x, minion)), (SELECT 1, minion FROM "b"), c"#;
    let found = mentions(sql).unwrap();
    assert!(["vm", "a", "b", "c"].iter().all(|it| found.table(it)) && !found.table("minion"));
    assert!(found.grain("tags") && !found.grain("mem"));
    assert!(mentions("SELECT v.* FROM vm v").unwrap().grain("mem"));
    assert!(mentions("DROP TABLE vm").is_err());
}
