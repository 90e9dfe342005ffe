# Fits the peers: problems as JSON on standard input, and results on standard output.
# Run it through `python -m benchmarks.real_data --record`.
library(robustbase)
library(jsonlite)

expit <- plogis

peer <- function(problem) {
  set.seed(1)  # lmrob starts from random subsets
  if (is.null(problem$formula)) {
    fit <- lmrob(problem$y ~ 0 + problem$X, setting = "KS2014")
    stopifnot(fit$converged)
    scale <- fit$scale
  } else {
    fit <- nlrob(as.formula(problem$formula), as.data.frame(problem$data),
                 start = unlist(problem$start), method = "M", maxit = 500)
    stopifnot(fit$status == "converged")
    scale <- fit$Scale
  }
  estimates <- unname(coef(summary(fit)))
  stopifnot(nrow(estimates) == length(problem$names), is.finite(estimates[, 1:2]))
  list(n = length(resid(fit)), rejected = sum(abs(resid(fit)) > 3.5 * scale),
       names = problem$names, coef = estimates[, 1], se = estimates[, 2])
}

input <- file("stdin")
problems <- fromJSON(readLines(input, warn = FALSE))
close(input)
lines <- vapply(names(problems), function(name) {
  result <- tryCatch(peer(problems[[name]]), error = function(e) {
    message(name, ": ", conditionMessage(e))
    NULL
  })
  if (is.null(result)) return(NA_character_)
  sprintf('"%s":%s', name, toJSON(result, auto_unbox = TRUE, digits = I(7)))
}, "")
if (anyNA(lines)) stop("a peer failed on the sets above")
cat("{", paste(lines, collapse = ",\n"), "}", sep = "\n")
