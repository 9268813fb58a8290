test_that("expect_plot_output() fails unless every panel has visible data", {
  draw_axes <- \() plot(1:3, type = "n", main = "Title")
  expect_no_data <- \(code) expect_failure(expect_plot_output(code), "drew no data")
  expect_failure(expect_plot_output(NULL), "drew no panel")
  expect_no_data(plot.new())
  expect_no_data(draw_axes())
  expect_no_data(plot(1:3, c(NA, NaN, Inf), ylim = 0:1))
  expect_no_data(plot(1:3, ylim = c(10, 20)))
  expect_no_data({
    draw_axes()
    abline(h = 2)
    polygon(1:3, rep(NA, 3))
    legend("top", legend = "label", pch = 19, lty = 1)
  })
  expect_no_data(withr::with_par(list(mfrow = 1:2), {
    plot(1:3)
    draw_axes()
  }))
})

test_that("expect_plot_output() accepts points, bars and images, and checks the layout", {
  expect_success(expect_plot_output(plot(1:3, log = "xy")))
  expect_success(expect_plot_output(hist(1:9)))
  expect_success(expect_plot_output(image(diag(3))))
  expect_failure(
    expect_plot_output({
      par(mar = rep(1, 4))
      plot(1:3)
    }),
    "did not restore"
  )
})
