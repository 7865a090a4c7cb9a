//! A macro for declaring modules of thin wrapper functions.

/// Declares a module's `FUNCTIONS`. Each entry is a [`BlockingFunction`](super::BlockingFunction),
/// written as its help text, its name, a pattern for the
/// [`BlockingContext`](super::BlockingContext), its arguments as fields, and a body that returns a
/// `Result`.
macro_rules! tasks {
    ($(
        $(#[doc = $help:literal])+
        $name:literal ($work:pat $(, $(#[$note:meta])* $field:ident: $type:ty)* $(,)?) $body:block
    )+) => {
        pub(super) const FUNCTIONS: &[super::HostFunction] = &[$({
            #[derive(serde::Deserialize)]
            struct Arguments {
                $($(#[$note])* $field: $type,)*
            }

            fn answer(
                Arguments { $($field),* }: Arguments,
                $work: &super::BlockingContext,
            ) -> anyhow::Result<impl serde::Serialize> $body

            impl super::BlockingFunction for Arguments {
                const NAME: &str = $name;
                const HELP: &str = concat!($($help),+).trim_ascii_start();

                fn run(self, ctx: &super::BlockingContext) -> anyhow::Result<super::Return> {
                    Ok(super::Return::ok(brine_wire::value::to_value(answer(self, ctx)?)?))
                }
            }

            super::HostFunction::of::<super::Blocking<Arguments>>()
        }),+];
    };
}
pub(super) use tasks;
