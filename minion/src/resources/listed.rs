//! The functions that the inventory answers by itself.

use brine_common::arguments::{ArgumentError, Rest, bind};
use brine_common::python;
use brine_common::target::{KEY_DELIMITER, walk};
use brine_wire::value::{Map, Value};
use brine_wire::{Call, ResourceType};
use serde::Deserialize;

use super::{Answers, Lacking, PING, Resource};
use crate::functions::Return;

pub(super) const GRAIN_FUNCTIONS: [&str; 4] =
    ["grains.get", "grains.item", "grains.items", "grains.ls"];

pub(super) async fn run(
    rtype: &ResourceType,
    call: &Call,
    resources: Vec<Resource>,
    answers: Answers,
) -> Result<(), Lacking> {
    let question = Question::bind(call).ok_or(Lacking)?;
    for resource in resources {
        let answer = match &question {
            Ok(question) => Return::ok(question.answer(|| resource.grains(rtype))),
            Err(error) => Return::failure(error.to_string()),
        };
        let _ = answers.send((resource.index, answer)).await;
    }
    Ok(())
}

enum Question {
    Ping(Nothing),
    Get(Get),
    Item(Item),
    Items(Nothing),
    Ls(Nothing),
}

#[derive(Deserialize)]
pub(super) struct Nothing {}

#[derive(Deserialize)]
struct Get {
    key: String,
    #[serde(default = "empty")]
    default: Value,
    delimiter: Option<String>,
}

#[derive(Deserialize)]
struct Item {
    args: Rest,
    #[serde(default = "empty")]
    default: Value,
    delimiter: Option<String>,
}

impl Question {
    fn bind(call: &Call) -> Option<Result<Self, ArgumentError>> {
        Some(match call.function.as_str() {
            PING => bind(call).map(Self::Ping),
            "grains.get" => bind(call).map(Self::Get),
            "grains.item" => bind(call).map(Self::Item),
            "grains.items" => bind(call).map(Self::Items),
            "grains.ls" => bind(call).map(Self::Ls),
            _ => return None,
        })
    }

    fn answer(&self, grains: impl FnOnce() -> Map) -> Value {
        match self {
            Self::Ping(_) => true.into(),
            Self::Items(_) => grains().into(),
            Self::Ls(_) => {
                let mut grains = grains();
                grains.sort_keys();
                grains.into_iter().map(|(name, _)| name).collect()
            }
            Self::Get(Get { key, default, delimiter }) => {
                find(&grains().into(), key, delimiter.as_deref()).unwrap_or(default).clone()
            }
            Self::Item(Item { args, default, delimiter }) => {
                let grains = grains().into();
                let entries = args.0.iter().map(|key| {
                    let key = key.typed.clone().unwrap_or_else(|| python::text(&key.value));
                    let value = find(&grains, &key, delimiter.as_deref()).unwrap_or(default);
                    (key, value.clone())
                });
                entries.collect()
            }
        }
    }
}

fn find<'a>(grains: &'a Value, path: &str, delimiter: Option<&str>) -> Option<&'a Value> {
    path.split(delimiter.unwrap_or(KEY_DELIMITER)).try_fold(grains, walk)
}

fn empty() -> Value {
    "".into()
}
