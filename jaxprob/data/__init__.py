"""Users' data as arrays: conversion, class labels, weights and missing values."""
