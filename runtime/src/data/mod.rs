//! Loading data: samples, transforms, parallel workers, and resources that load once.
//!
//! ```
//! use dltop_runtime::data::{Dataset, Failure, Loader};
//! use dltop_runtime::{Generator, Tensor};
//!
//! let words = vec!["one", "three", "eleven"];
//! let lengths = words.map(|word: &str, _: &mut Generator| -> Result<_, Failure> {
//!     Ok(vec![Tensor::scalar(word.len() as i64)?])
//! });
//! let mut loader = Loader::new(lengths, 2)?.threads(2)?;
//! let batches = loader.epoch().collect::<Result<Vec<_>, _>>()?;
//! assert_eq!(batches[0][0].to_vec::<i64>()?, [3, 5]);
//! # Ok::<(), dltop_runtime::Error>(())
//! ```

mod dataset;
mod loader;
mod process;
mod resource;
mod worker;

pub use dataset::{Dataset, Mapped, Transform};
pub use loader::{Epoch, Loader};
pub use process::serve;
pub use resource::{Recipe, Resource};

/// Why a sample or a resource could not be loaded.
pub type Failure = Box<dyn std::error::Error + Send + Sync>;

/// Runs the program's own code, and returns its error or its panic as text.
fn catch_panic<T>(body: impl FnOnce() -> Result<T, Failure>) -> Result<T, String> {
    match std::panic::catch_unwind(std::panic::AssertUnwindSafe(body)) {
        Ok(result) => result.map_err(|failure| failure.to_string()),
        Err(panic) => {
            let owned = panic.downcast_ref::<String>().map(String::as_str);
            let message = owned.or(panic.downcast_ref::<&str>().copied());
            Err(format!("it panicked: {}", message.unwrap_or("no message")))
        }
    }
}
