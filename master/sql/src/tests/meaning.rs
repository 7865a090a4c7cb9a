//! A query gives what its author means, whichever type a cell has.

use brine_wire::value::json;

use super::{Inventory, fleet};

#[test]
fn cells_compare_by_number_with_numbers_and_as_text_with_text() {
    let cases = [
        ("mem > 16", "b g h"),
        ("16 < mem", "b g h"),
        ("mem < 16", "a"),
        ("NOT mem > 16", "a"),
        ("mem > '16'", "b g h"),
        ("mem BETWEEN 8 AND 32", "a g h"),
        ("mem NOT BETWEEN 8 AND 32", "b"),
        ("mem IN (8, 32.0, 'n/a')", "a c g"),
        ("mem <> 8", "b c d e f g h"),
        ("mem > 100 OR team = 'Web'", "b e"),
        ("CASE WHEN mem > 16 THEN 1 END", "b g h"),
        ("CASE mem WHEN 8 THEN 1 WHEN '32' THEN 1 END", "a g"),
        ("coalesce(mem, 0) * 2 > 32", "b g h"),
        ("CAST(mem AS INTEGER) = 16", "d h"),
        ("replace(mem, ',', '.') < 2", "e"),
        ("mem > (SELECT avg(mem) FROM vm)", "b"),
        ("mem = (SELECT max(mem) FROM vm)", "b"),
        ("floor(mem / 10.0) = 1", "h"),
        ("ceil(mem) = 17 OR sqrt(pow(mem, 2)) = 8", "a h"),
        ("mem > rack", "b g h"),
        ("rack = 16", "a b g"),
        ("rack = '16'", "a g"),
        ("rack IN (SELECT rack FROM minion)", "a c d g"),
        ("rack IN (SELECT count(*) FROM minion)", "c d"),
        ("(rack, team) = (16, 'web')", "a b"),
        ("(rack, mem) > (16, 30)", "b g"),
        ("(rack, minion) IN (SELECT rack, id FROM minion)", "c d g"),
        ("zip = '01234'", "a"),
        ("fw = '1.10'", "a d"),
        ("fw > 1.9 COLLATE version", "a d"),
        ("fw = 1.10 COLLATE deb", "a d"),
        ("fw BETWEEN '1.9' AND '1.10' COLLATE rpm", "a c d"),
        ("created >= '2024'", "g"),
        ("created < date('2024-01-01')", "h"),
        ("team = 'WEB' COLLATE nocase", "a b e"),
        ("team LIKE 'WE%'", "a b e"),
        ("team GLOB 'w*'", "a b"),
        ("team REGEXP '^[wW]'", "a b e"),
        ("mem LIKE '3%'", "g"),
        ("team IS NULL", "h"),
        ("spot", "g"),
        ("NOT spot", "h"),
        ("spot = 'true'", "g"),
        ("on_call", "a d"),
        ("on_call = false", "b"),
        ("on_call IS TRUE", "a d"),
        ("id > 'f'", "g h"),
        ("id LIKE 'A%'", "a"),
        ("srn IN ('vm:c', 'other:d')", "c"),
        ("minion = 'm2'", "g h"),
        ("Tags ->> 'env' = 'prod'", "g"),
        ("\"tags:env\" = 'test'", "h"),
        ("grains ->> '$.Tags.env' = 'prod'", "g"),
        ("json_extract(tags, '$[1].Value') = 'prod'", "g"),
        ("owner ->> 'team' = 'ops'", "g"),
        ("grains ->> '$.mem' > 16", "b g h"),
        ("'web' IN (SELECT value FROM json_each(roles))", "g h"),
    ];
    let cases = cases.map(|(condition, ids)| {
        // Inside CASE and a subquery, no condition can be a filter.
        let hidden = format!(
            "SELECT id FROM (SELECT *, grains FROM vm) vm WHERE CASE WHEN {condition} THEN 1 END"
        );
        let plain = format!("SELECT id FROM vm WHERE {condition} ORDER BY id");
        (if condition.contains(':') { plain.clone() } else { hidden }, plain, ids)
    });
    fleet().check(&Vec::from_iter(
        cases.iter().flat_map(|(one, other, ids)| [(&**one, *ids), (&**other, *ids)]),
    ));
}

#[test]
fn order_aggregates_and_joins_go_by_number() {
    fleet().check(&[
        ("SELECT id FROM vm ORDER BY mem", "a h g b f e d c"),
        ("SELECT id, mem AS m FROM vm ORDER BY m DESC LIMIT 2", "b|128 g|32"),
        ("SELECT fw FROM vm WHERE fw <> '' ORDER BY 1 COLLATE version", "1.1 1.9 1.10 1.10"),
        ("SELECT sum(mem), avg(mem), min(mem), max(mem), count(mem) FROM vm", "184.5|46.125|8|128|8"),
        ("SELECT min(team), max(created), min(zip), max(fw COLLATE deb) FROM vm", "Web|2025-03-01|01234|1.10"),
        ("SELECT id, max(mem) FROM vm", "b|128"),
        ("SELECT rack FROM vm EXCEPT SELECT rack FROM minion ORDER BY 1", "3 016 x"),
        ("SELECT rack, count(*) FROM vm GROUP BY rack", "2|2 3|1 016|1 16|2 x|2"),
        ("SELECT DISTINCT fw FROM vm", "null 1.1 1.10 1.9 "),
        ("SELECT team, sum(mem) s FROM vm GROUP BY 1 HAVING s > 20 ORDER BY s DESC", "web|136 db|32"),
        ("SELECT group_concat(id, '' ORDER BY mem DESC) FROM vm WHERE mem > 0", "bgha"),
        ("SELECT id, rank() OVER w FROM vm WHERE mem > 16 WINDOW w AS (ORDER BY mem) ORDER BY id", "b|3 g|2 h|1"),
        ("SELECT count(*) OVER (ORDER BY mem RANGE 10 PRECEDING) FROM vm WHERE mem > 0", "1 2 1 1"),
        ("SELECT mem FROM vm WHERE mem > 0 UNION SELECT rack FROM minion ORDER BY mem", "2 8 16 16.5 32 128"),
        ("SELECT v.id, m.id FROM vm v JOIN minion m USING (rack) ORDER BY 1", "a|m2 c|m1 d|m1 g|m2"),
        ("SELECT m.id, v.id FROM minion m LEFT JOIN vm v ON v.minion = m.id AND v.mem > 64", "m1|b m2|null"),
        ("SELECT m.id FROM minion m LEFT JOIN vm v ON v.minion = m.id AND v.spot WHERE v.id IS NULL", "m1"),
        ("SELECT DISTINCT rack FROM minion FULL JOIN (SELECT 7 rack) USING (rack) ORDER BY 1", "2 7 16"),
        ("SELECT count(*) FROM vm a JOIN vm b ON a.team = b.team COLLATE nocase", "25"),
        ("WITH big(m) AS (SELECT mem FROM vm) SELECT m FROM big WHERE m > 20", "128 32"),
        ("WITH n(x) AS (VALUES (1) UNION ALL SELECT x + 1 FROM n WHERE x < 3) SELECT x FROM n", "1 2 3"),
        ("SELECT 5 AS five, count(*) FROM vm GROUP BY five ORDER BY five", "5|8"),
    ]);
}

#[test]
fn a_cell_comes_back_as_it_was() {
    let fleet = fleet();
    let sql = "SELECT zip, mem, spot, roles, \"owner:team\" FROM vm WHERE id = 'g' OR id = 'a' ORDER BY id";
    let rows = json!([["01234", "8", null, null, null], [null, 32, true, ["web", "db"], "ops"]]);
    assert_eq!(json!(fleet.answer(sql).rows), rows);
    let sql =
        "SELECT spot FROM vm WHERE id = 'h' UNION ALL SELECT roles FROM vm WHERE minion = 'm2'";
    assert_eq!(json!(fleet.answer(sql).rows), json!([[false], [["web", "db"]], ["web"]]));
    let grains = json!([[{"site": "oslo", "rack": 2, "id": "m1"}]]);
    assert_eq!(json!(fleet.answer("SELECT grains FROM minion LIMIT 1").rows), grains);
}

#[test]
fn cells_that_are_no_numbers_are_counted() {
    let fleet = fleet();
    let three = "3 cells of vm.mem are not numbers, such as '1,5'";
    for (sql, start) in [
        ("SELECT id FROM vm WHERE mem > 16", three),
        ("SELECT id FROM vm WHERE mem > 16 AND rack > 1 AND team <> '' LIMIT 1", three),
        ("SELECT id FROM vm WHERE mem = 16 OR team = 'x'", three),
        ("SELECT sum(m) FROM (SELECT mem m FROM vm), minion", three),
        ("SELECT id FROM vm ORDER BY mem", three),
        (
            "SELECT max(mem) FROM vm WHERE team = 'db'",
            "2 cells of vm.mem are not numbers, such as '16 GB'",
        ),
        ("SELECT id FROM vm WHERE trim(mem) > 16", "3 values of trim"),
        ("SELECT id FROM vm WHERE mem > '16'", "3 values of mem"),
    ] {
        let warnings = fleet.answer(sql).warnings;
        assert!(warnings.first().is_some_and(|it| it.starts_with(start)), "{sql}: {warnings:?}");
    }
    for sql in [
        "SELECT sum(mem) FROM vm WHERE team = 'web'",
        "SELECT mem, max(team) FROM vm WHERE mem = '16 GB' GROUP BY mem ORDER BY id, team",
    ] {
        assert_eq!(fleet.answer(sql).warnings, [""; 0], "{sql}");
    }
}

#[test]
fn comparing_a_list_or_map_with_one_value_warns() {
    let fleet = fleet();
    let warnings = |test: &str| fleet.answer(&format!("SELECT id FROM vm WHERE {test}")).warnings;
    for test in ["roles = 'db'", "roles NOT IN ('db')", "owner = 'ops'", r#""Tags:Key" = 'env'"#] {
        assert!(warnings(test).concat().contains("has lists or maps"), "{test}");
    }
    for test in ["roles = '[]'", r#""Tags:env" = 'prod'"#, "team = 'db'"] {
        assert_eq!(warnings(test), [""; 0], "{test}");
    }
    let advised = r#"SELECT id FROM vm WHERE 'db' IN (SELECT value FROM json_each("roles"))"#;
    fleet.check(&[(advised, "g")]);
}

#[test]
fn a_long_integer_equals_only_its_own_digits() {
    let rows = json!({"a": {"n": "89014103211118510720"}, "b": {"n": "89014103211118510721"}});
    Inventory::default().with("m", "sim", rows).check(&[
        ("SELECT id FROM sim WHERE n = 89014103211118510720", "a"),
        ("SELECT id FROM sim WHERE n IN (1, 89014103211118510721)", "b"),
        ("SELECT id FROM sim WHERE trim(n) <> 89014103211118510720", "b"),
        ("SELECT id FROM sim WHERE n > 9999999999999999999", "a b"),
    ]);
}
