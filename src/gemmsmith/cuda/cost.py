def cheapest(problem, kernel, card):
    return 1.0, 1
