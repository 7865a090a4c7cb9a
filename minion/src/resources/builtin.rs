//! The functions that are answered from the inventory alone: `test.ping` and `grains.*`.

use brine_matchers::{KEY_DELIMITER, walk};
use brine_runtime::arguments::{ArgumentError, Rest, bind};
use brine_runtime::function::Return;
use brine_runtime::python;
use brine_wire::value::{Map, Value};
use brine_wire::{Call, ResourceType};
use serde::Deserialize;

use super::resource::{PING, Resource, ReturnSender, Unsupported};

pub(super) const GRAIN_FUNCTIONS: [&str; 4] =
    ["grains.get", "grains.item", "grains.items", "grains.ls"];

pub(super) async fn run(
    rtype: &ResourceType,
    call: &Call,
    resources: Vec<Resource>,
    returns: ReturnSender,
) -> Result<(), Unsupported> {
    let builtin = BuiltinCall::bind(call).ok_or(Unsupported)?;
    for resource in resources {
        let answer = match &builtin {
            Ok(builtin) => Return::ok(builtin.evaluate(|| resource.grains(rtype))),
            Err(error) => Return::failure(error.to_string()),
        };
        let _ = returns.send((resource.index, answer)).await;
    }
    Ok(())
}

enum BuiltinCall {
    Ping(NoArgs),
    Get(Get),
    Item(Item),
    Items(NoArgs),
    Ls(NoArgs),
}

#[derive(Deserialize)]
pub(super) struct NoArgs {}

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

impl BuiltinCall {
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

    fn evaluate(&self, grains: impl FnOnce() -> Map) -> Value {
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
