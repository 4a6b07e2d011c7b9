//! The end of a call.

use crate::{BoxError, Error, Outcome, Report};

/// A call that has ended.
pub(crate) struct Ended {
    pub report: Report,
    /// The last attempt's error as it came, whose text may hold a secret.
    pub cause: Option<BoxError>,
}

impl Ended {
    /// The caller's result, with the report in the response's extensions. `unknown` is always an
    /// error, and so is having no response.
    #[inline]
    pub(crate) fn into_result<B, T>(
        self,
        response: Option<http::Response<B>>,
        convert: impl FnOnce(http::Response<B>) -> T,
    ) -> Result<T, Error<T>> {
        let Self { report, cause } = self;
        let convert = |mut response: http::Response<B>, report| {
            response.extensions_mut().insert::<Report>(report);
            convert(response)
        };
        match response {
            Some(response) if report.outcome() != Outcome::Unknown => Ok(convert(response, report)),
            response => {
                let response = response.map(|response| convert(response, report.clone()));
                Err(Error::new(report, response, cause))
            }
        }
    }
}
