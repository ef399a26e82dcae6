use std::time::{Duration, Instant};

use super::Result;

/// An outage would otherwise fill the log with the same line.
const LOG_EVERY: Duration = Duration::from_secs(30);

/// Does `work` for ever, with a pause before each run. A failure is counted and logged, and the next run tries again.
pub async fn repeat<S: Clone, F: Future<Output = Result<()>>>(
    shared: S,
    pause: Duration,
    job: &'static str,
    work: impl Fn(S) -> F,
) {
    let mut logged_at = None::<Instant>;
    loop {
        if !pause.is_zero() {
            tokio::time::sleep(pause).await;
        }
        if let Err(error) = work(shared.clone()).await {
            metrics::counter!("tallygate_job_failures_total", "job" => job).increment(1);
            if logged_at.is_none_or(|at| at.elapsed() >= LOG_EVERY) {
                logged_at = Some(Instant::now());
                tracing::warn!(%error, "cannot {job}; will try again");
            }
        }
    }
}
