//! `/v1/query` and `/v1/schema`.

use axum::extract::State;
use serde::Deserialize;
use utoipa::openapi::{ArrayBuilder, Object, ObjectBuilder, RefOr, Schema, schema::SchemaType};
use utoipa::{PartialSchema, ToSchema};

use super::answer::{self, Document, Lines, List, Listed, send, text_of};
use super::failure::Outcome;
use super::input::InBody;
use crate::api::typed::{RowBatch, Table, Typed};
use crate::http::caller::Caller;
use crate::http::state::Http;
use crate::inventory::history::parse_time;

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Statement {
    /// One read-only statement, in SQLite's dialect.
    #[schema(example = "SELECT id, os FROM minion")]
    sql: String,
    /// Reads the inventory as it was: an age such as `24h`, or a time.
    at: Option<String>,
}

#[derive(Default)]
struct Rows(Option<Lines>);

impl Document for Rows {
    type Item = RowBatch;

    fn write(&mut self, RowBatch { columns, rows }: RowBatch, json: &mut String) {
        let lines = self.0.get_or_insert_with(|| {
            json.extend(["{\"columns\":", &text_of(columns), ",\"items\":[\n"]);
            Lines::default()
        });
        rows.into_iter().for_each(|row| lines.add(row, json));
    }

    fn close(&mut self, json: &mut String) {
        json.push(']');
    }
}

impl PartialSchema for Rows {
    fn schema() -> RefOr<Schema> {
        let row = ArrayBuilder::new().items(Object::with_type(SchemaType::AnyValue));
        let rows = ArrayBuilder::new().description(Some("Each row's values.")).items(row);
        let members = [
            ("columns", Vec::<String>::schema()),
            ("items", rows.into()),
            ("warnings", Vec::<String>::schema()),
        ];
        let add = |object: ObjectBuilder, (name, schema): (&str, RefOr<Schema>)| {
            object.property(name, schema).required(name)
        };
        members.into_iter().fold(ObjectBuilder::new(), add).into()
    }
}

impl ToSchema for Rows {}

/// Runs an SQL statement on one snapshot of the inventory, and streams its rows.
#[utoipa::path(
    post, path = "/v1/query", tag = "inventory", request_body = Statement,
    responses((status = 200, description = "All rows.", body = Rows))
)]
pub(super) async fn run_query(
    State(http): State<Http>,
    caller: Caller,
    InBody(body): InBody<Statement>,
) -> Outcome {
    let reply = send(
        &http,
        &caller,
        Typed::Query { sql: body.sql, at: body.at.as_deref().map(parse_time).transpose()? },
    );
    answer::document(&http, &caller, reply, Rows::default()).await
}

/// Lists the tables that a query can read.
#[utoipa::path(
    get, path = "/v1/schema", tag = "inventory",
    responses((status = 200, description = "The tables.", body = Listed<Table>))
)]
pub(super) async fn get_schema(State(http): State<Http>, caller: Caller) -> Outcome {
    let reply = send(&http, &caller, Typed::Schema);
    answer::document(&http, &caller, reply, List::<Table>::default()).await
}
