"""What a fit returns, and how it is put into words."""
