//! No statement panics, or fails as if the master were at fault.

use std::time::Duration;

use brine_fuzz::Mutator;

use super::fleet;
use crate::{Error, Limits, mentions};

const SAMPLES: [&str; 7] = [
    "SELECT team, sum(mem) AS s FROM vm WHERE mem > 16 AND id LIKE 'a%' GROUP BY 1 HAVING s > 1 ORDER BY s DESC LIMIT 3",
    "SELECT * FROM package p LEFT JOIN minion m ON m.id = p.minion WHERE version < '3' COLLATE deb",
    "WITH x(a) AS (VALUES (1) UNION ALL SELECT a + 1 FROM x WHERE a < 3) SELECT a FROM x EXCEPT SELECT rack FROM vm ORDER BY 1",
    "SELECT v.id, value, \"Tags:env\", tags ->> '$.env' FROM vm v, json_each(roles) WHERE (rack, team) IN (SELECT 16, 'db')",
    "SELECT max(mem) FILTER (WHERE spot) OVER (w ROWS 1 PRECEDING) FROM vm WINDOW w AS (PARTITION BY team ORDER BY fw)",
    "SELECT CASE rack WHEN 2 THEN x'00' ELSE CAST(zip AS TEXT) END FROM vm NATURAL FULL JOIN (SELECT 2 rack) WHERE mem BETWEEN 1 AND fw",
    "SELECT DISTINCT srn, grains FROM vm WHERE team REGEXP 'w.' OR NOT EXISTS (SELECT 1 FROM minion WHERE id = vm.minion)",
];

const WORDS: &str = "( ) , . ; * = < || -> ' \" ` [ ] -- /* : $ ? NULL TRUE NOT AND OR IN IS AS ON USING \
    SELECT FROM WHERE JOIN RIGHT UNION VALUES DISTINCT COLLATE ESCAPE OVER min( count(*) iif( rowid mem vm 0x1 1_0";

#[test]
fn no_statement_panics() {
    let (fleet, limits) = (fleet(), Limits { time: Duration::from_millis(200), memory: 16 << 20 });
    SAMPLES.iter().for_each(|sql| drop(fleet.answer(sql)));
    Mutator::new(SAMPLES, WORDS).run_on_text(3000, |sql, _| {
        let is_valid = mentions(sql).is_ok();
        match fleet.run(sql, limits) {
            Ok(_) => assert!(is_valid),
            // SQLite reports a panic in a callback, or a fault in the rewritten text, as a message.
            Err(Error::Query(message)) => {
                assert!(!message.contains("panic"), "{message}");
                assert!(!is_valid || !message.contains("syntax error"), "{message}");
            }
            Err(Error::Time(_) | Error::Memory(_)) => {}
            Err(other) => panic!("{other:?}"),
        }
    });
}
